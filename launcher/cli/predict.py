"""The `predict` command."""

import argparse
from typing import Any

from launcher.cli import flags
from launcher.core.errors import InputError


def add_command(commands: Any) -> None:
    """Add `predict` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "predict", predict)
    flags.add_trained_model(parser)
    parser.add_argument(
        "inputs",
        nargs="+",
        type=flags.path_of("INPUT"),
        metavar="INPUT",
        help="images, or folders of them; or one .npz whose codes are to be decoded",
    )
    flags.add_out(parser, "DIR", "the folder for the results", default="predictions")
    parser.add_argument(
        "--features",
        action="store_true",
        help="write the backbone's features to features.npz, in place of predictions",
    )
    parser.add_argument(
        "--format",
        choices=["coco"],
        help="write a COCO data set: the images, with the detections as their labels",
    )
    flags.add_tta(parser)


def predict(arguments: argparse.Namespace) -> None:
    """Run a trained model on image files, or decode codes."""
    from launcher.dataflows.datasets.probe import index_inputs

    archives = [path for path in arguments.inputs if path.suffix.lower() == ".npz"]
    if archives and (len(arguments.inputs) > 1 or arguments.features or arguments.format):
        raise InputError(
            f"{archives[0]}: give an .npz of codes alone, and without --features or --format."
        )
    images = None if archives else index_inputs(arguments.inputs)  # before TensorFlow starts
    trained = flags.open_target(arguments)
    from launcher.inference.predict import decode_codes, predict_images

    if images is None:
        decode_codes(trained, archives[0], arguments.out)
    else:
        predict_images(trained, images, arguments.out, arguments.features, bool(arguments.format))
