"""The `predict` command."""

import argparse
import dataclasses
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
        type=flags.path_of("INPUT", takes_urls=True),
        metavar="INPUT",
        help="images, slides, folders of them, and videos; or one .npz of codes to decode",
    )
    flags.add_out(
        parser, "DIR", "the folder or the URL for the results", "predictions", takes_urls=True
    )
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
    parser.add_argument(
        "--tile",
        type=flags.at_least(32),
        metavar="SIDE",
        help="detect in overlapping tiles of this side (default: for slides, the model's size)",
    )
    scale = parser.add_mutually_exclusive_group()
    scale.add_argument(
        "--level",
        type=flags.at_least(0),
        metavar="N",
        help="read slides at this pyramid level (default: 0, the finest)",
    )
    scale.add_argument(
        "--mpp", type=float, metavar="SIZE", help="read slides at this many micrometres per pixel"
    )
    flags.add_tta(parser)


def predict(arguments: argparse.Namespace) -> None:
    """Run a trained model on images, slides and videos, or decode codes."""
    from launcher.dataflows.datasets.probe import index_inputs

    archives = [path for path in arguments.inputs if path.suffix.lower() == ".npz"]
    if archives and (len(arguments.inputs) > 1 or arguments.features or arguments.format):
        raise InputError(
            f"{archives[0]}: give an .npz of codes alone, and without --features or --format."
        )
    images = None if archives else index_inputs(arguments.inputs)  # before TensorFlow starts
    trained = flags.open_target(arguments)
    from launcher.inference.predict import Options, decode_codes, predict_files

    if images is None:
        decode_codes(trained, archives[0], arguments.out)
    else:
        options = {
            field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)
        }
        predict_files(trained, images, arguments.out, Options(**options))
