"""The `sample` command."""

import argparse
import math
from typing import Any

from launcher.cli import flags
from launcher.core.errors import InputError, suggestion

_MAX_SAMPLES = 10_000


def add_command(commands: Any) -> None:
    """Add `sample` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "sample", sample)
    flags.add_trained_model(parser)
    flags.add_out(parser, "FILE.png", "the image to write", default="samples.png")
    parser.add_argument(
        "--count", type=flags.at_least(1), default=64, help="the number of samples (default: 64)"
    )
    parser.add_argument(
        "--class",
        dest="label",
        metavar="CLASS",
        help="a class's name or index (default: each class in turn)",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=1.0,
        help="below 1 gives more typical, less varied samples (default: 1)",
    )
    parser.add_argument(
        "--seed", type=flags.at_least(0), default=0, help="the random seed (default: 0)"
    )


def sample(arguments: argparse.Namespace) -> None:
    """Sample images from a vae or a pixelcnn."""
    if not 0 <= arguments.temperature < math.inf:
        raise InputError(f"--temperature {arguments.temperature}: should be 0 or more.")
    if arguments.count > _MAX_SAMPLES:
        raise InputError(
            f"--count {arguments.count}: one image holds at most {_MAX_SAMPLES:,} samples."
        )
    if arguments.out.suffix.lower() != ".png":
        raise InputError(f"--out {arguments.out}: should end in .png.")
    trained = flags.open_target(arguments)
    from launcher.callbacks.image_summary import square_grid
    from launcher.dataflows.formats.images import encode_png

    outputs = trained.outputs("--out")
    outputs.check(arguments.out, (".png",))
    label = _class_index(arguments.label, trained.model.class_names)
    images = trained.sampler().sample(
        trained.pretrained.values, arguments.count, label, arguments.temperature, arguments.seed
    )
    outputs.write(arguments.out, encode_png(square_grid(images)))
    print(arguments.out)


def _class_index(text: str | None, names: tuple[str, ...]) -> int | None:
    """Return the index of the class that --class names, or None without the flag."""
    if text is None:
        return None
    if not names:
        return 0  # A model without classes refuses any label, with a message of its own.
    if text in names:
        return names.index(text)
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    raise InputError(
        f"--class {text}: should be a name, or an index below {len(names)}. "
        f"{suggestion(text, names[:1000])}"
    )
