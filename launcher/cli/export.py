"""The `export` command."""

import argparse
from typing import Any

from launcher.cli import flags
from launcher.compat.startup import start_tensorflow
from launcher.core.console import log
from launcher.core.errors import InputError


def add_command(commands: Any) -> None:
    """Add `export` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "export", export)
    flags.add_trained_model(parser, data=True)
    parser.add_argument(
        "--format",
        required=True,
        choices=("saved-model", "frozen", "onnx", "tflite", "npz"),
        help="npz holds only the weights; the others can be run",
    )
    flags.add_out(parser, "PATH", "the file to write; for saved-model, a folder")
    parser.add_argument(
        "--int8",
        action="store_true",
        help="quantise an onnx or a tflite export, calibrated on the run's data or --data",
    )
    parser.add_argument(
        "--int8-tolerance",
        type=float,
        default=0.05,
        metavar="SHARE",
        help="the share of its score that an int8 export may lose and be written (default: 0.05)",
    )
    parser.add_argument(
        "--part", metavar="NAME", help="export only the encoder or the decoder of a vqvae or a vae"
    )
    parser.add_argument(
        "--benchmark", action="store_true", help="also measure latency and throughput"
    )


def export(arguments: argparse.Namespace) -> None:
    """Export a trained model for other programs, and verify the export."""
    kind, int8 = arguments.format, arguments.int8
    if int8 and kind not in ("onnx", "tflite"):
        raise InputError(f"--int8 needs --format onnx or tflite, not {kind}.")
    if not arguments.int8_tolerance >= 0:
        raise InputError(f"--int8-tolerance {arguments.int8_tolerance}: should be 0 or more.")
    if arguments.data and kind == "npz":
        raise InputError("--data evaluates an export, and --format npz holds only weights.")
    if arguments.part and (int8 or arguments.data or kind == "npz"):
        raise InputError("--part cannot go with --int8, --data or --format npz. Leave one out.")
    start_tensorflow()
    from launcher.inference.export.command import export_model
    from launcher.inference.export.comparison import open_with_data
    from launcher.inference.export.formats import check_installed

    check_installed(kind)
    if int8 or arguments.data or (kind == "tflite" and not arguments.part):
        try:
            trained, data = open_with_data(arguments.target, flags.request_of(arguments))
        except InputError as error:
            if int8 or arguments.data:
                raise
            trained, data = flags.open_target(arguments), None
            log.info("The export will not be evaluated. %s", error)
    else:
        trained, data = flags.open_target(arguments), None
    tolerance = arguments.int8_tolerance if int8 else None
    for line in export_model(
        trained, kind, arguments.out, arguments.benchmark, data, tolerance, arguments.part
    ):
        print(line, flush=True)
