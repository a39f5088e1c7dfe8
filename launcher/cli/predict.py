"""The `predict` command."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.cli import flags
from launcher.core.errors import InputError

if TYPE_CHECKING:
    from launcher.inference.trained import Trained
    from launcher.models.base.capabilities import Files


class _Work(NamedTuple):
    trained: "Trained"
    sources: list[Path]  # the files that are read
    names: list[str]  # of those to write
    results: "Files"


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


def predict(arguments: argparse.Namespace) -> None:
    """Run a trained model on image files, or decode codes."""
    trained, sources, names, results = _decoding(arguments) or _predicting(arguments)
    outputs = trained.outputs("--out", sources)
    for name in names:
        outputs.check(arguments.out / name, (Path(name).suffix,))
    for result in results:
        if isinstance(result, str):
            print(result)
            continue
        name, content = result
        path = arguments.out / name
        outputs.check(path, (path.suffix,))  # Some names are known only once the result is.
        outputs.write(path, content)
        print(path)


def _predicting(arguments: argparse.Namespace) -> _Work:
    from launcher.dataflows.datasets.inputs import as_trained_on, index_inputs

    inputs = index_inputs(arguments.inputs)
    trained = flags.open_target(arguments)
    if arguments.features:
        extractor = trained.feature_extractor()
        names, results = [extractor.features_file()], extractor.predict_features
    else:
        model = trained.image_predictor()
        names, results = model.predicted_files(inputs), model.predict
    sources = [Path(inputs.name(index)) for index in range(len(inputs))]
    inputs = as_trained_on(inputs, trained.model.config)
    return _Work(trained, sources, names, results(trained.pretrained.values, inputs))


def _decoding(arguments: argparse.Namespace) -> _Work | None:
    """Return the work for an .npz, or None if the inputs are images."""
    archives = [path for path in arguments.inputs if path.suffix.lower() == ".npz"]
    if not archives:
        return None
    if len(arguments.inputs) > 1 or arguments.features:
        raise InputError(f"{archives[0]}: give an .npz of codes alone, and without --features.")
    trained = flags.open_target(arguments)
    from launcher.inference.samples import decoded_files

    return _Work(trained, archives, *decoded_files(trained, archives[0]))
