"""The `sample` command."""

import argparse
import math
from typing import Any

from launcher.cli import flags
from launcher.core import limits
from launcher.core.errors import InputError, suggestion

_MAX_SAMPLES = 10_000


def add_command(commands: Any) -> None:
    """Add `sample` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "sample", sample)
    flags.add_trained_model(parser)
    flags.add_out(
        parser,
        "PATH",
        "a .png of all samples, an .npz, or a folder for a PNG each; on a disk or in a bucket",
        default="samples.png",
        takes_urls=True,
    )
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
        "--top-k",
        type=flags.at_least(1),
        metavar="K",
        help="draw each code from the K most probable",
    )
    parser.add_argument(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="nucleus sampling: draw from the most probable codes, whose probabilities sum to P",
    )
    parser.add_argument(
        "--guidance",
        type=float,
        default=1.0,
        metavar="SCALE",
        help="classifier-free guidance: above 1 follows the class more closely",
    )
    parser.add_argument(
        "--steps",
        type=flags.at_least(1),
        metavar="N",
        help="the number of denoising steps in diffusion (default: model.sample_steps)",
    )
    parser.add_argument(
        "--solver", choices=("euler", "heun"), help="diffusion's ODE solver (default: model.solver)"
    )
    parser.add_argument(
        "--seed", type=flags.at_least(0), default=0, help="the random seed (default: 0)"
    )


def sample(arguments: argparse.Namespace) -> None:
    """Sample images from a vae, a prior or a diffusion model."""
    _check_flags(arguments)
    trained = flags.open_target(arguments)
    from launcher.inference.samples import write_samples
    from launcher.models.base.capabilities import SampleOptions

    given = {
        name: getattr(arguments, name)
        for name in ("seed", "temperature", "top_k", "top_p", "guidance", "steps", "solver")
    }
    options = SampleOptions(label=_class_index(arguments.label, trained.model.class_names), **given)
    write_samples(trained, options, arguments.count, arguments.out)
    print(arguments.out)


def _check_flags(arguments: argparse.Namespace) -> None:
    for name in ("temperature", "guidance"):
        if not 0 <= getattr(arguments, name) < math.inf:
            raise InputError(f"--{name} {getattr(arguments, name)}: should be 0 or more.")
    if not 0 < arguments.top_p <= 1:
        raise InputError(f"--top-p {arguments.top_p}: should be above 0, and at most 1.")
    if (arguments.steps or 0) > limits.SAMPLE_STEPS:
        raise InputError(f"--steps {arguments.steps}: should be at most {limits.SAMPLE_STEPS:,}.")
    suffix = "" if arguments.out.is_dir() else arguments.out.suffix.lower()
    if suffix not in (".png", ".npz", ""):
        raise InputError(
            f"--out {arguments.out}: should end in .png or .npz, or be a folder. A new folder's "
            "name has no dot."
        )
    if suffix == ".png" and arguments.count > _MAX_SAMPLES:
        raise InputError(
            f"--count {arguments.count}: one image holds at most {_MAX_SAMPLES:,} samples. Give "
            "--out an .npz or a folder."
        )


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
