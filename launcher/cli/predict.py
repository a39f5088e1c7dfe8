"""The `predict` command."""

import argparse
from pathlib import Path
from typing import Any

from launcher.cli import flags


def add_command(commands: Any) -> None:
    """Add `predict` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "predict", predict)
    flags.add_trained_model(parser)
    parser.add_argument(
        "inputs",
        nargs="+",
        type=flags.path_of("INPUT"),
        metavar="INPUT",
        help="images, or folders of them",
    )
    flags.add_out(parser, "DIR", "the folder for the results", default="predictions")
    parser.add_argument(
        "--features",
        action="store_true",
        help="write the backbone's features to features.npz, in place of predictions",
    )


def predict(arguments: argparse.Namespace) -> None:
    """Run a trained model on image files."""
    from launcher.dataflows.datasets.inputs import as_trained_on, index_inputs

    inputs = index_inputs(arguments.inputs)
    trained = flags.open_target(arguments)
    if arguments.features:
        extractor = trained.feature_extractor()
        names, results = [extractor.features_file()], extractor.predict_features
    else:
        model = trained.image_predictor()
        names, results = model.predicted_files(inputs), model.predict
    outputs = trained.outputs("--out", (Path(inputs.name(index)) for index in range(len(inputs))))
    inputs = as_trained_on(inputs, trained.model.config)
    for name in names:
        outputs.check(arguments.out / name, (Path(name).suffix,))
    for result in results(trained.pretrained.values, inputs):
        if isinstance(result, str):
            print(result)
            continue
        name, content = result
        path = arguments.out / name
        outputs.check(path, (path.suffix,))  # Some names are known only once the result is.
        outputs.write(path, content)
        print(path)
