"""The `export` command."""

import argparse
from typing import Any

from launcher import api
from launcher.cli import flags


def add_command(commands: Any) -> None:
    """Add `export` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "export", export)
    flags.add_trained_model(parser, data=True)
    parser.add_argument(
        "--format",
        required=True,
        choices=api.EXPORT_FORMATS,
        help="the file format; npz holds only the weights",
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
        help="fail if int8 loses more than this fraction of the score (default: 0.05)",
    )
    parser.add_argument(
        "--part", metavar="NAME", help="export only the encoder or the decoder of a vqvae or a vae"
    )
    parser.add_argument(
        "--benchmark", action="store_true", help="also measure latency and throughput"
    )


def export(arguments: argparse.Namespace) -> None:
    """Export a trained model for other programs, and verify the export."""
    options = (arguments.int8, arguments.int8_tolerance, arguments.part, arguments.benchmark)
    request = flags.request_of(arguments)
    for line in api.export_lines(
        arguments.target, request, arguments.format, arguments.out, *options
    ):
        print(line, flush=True)
