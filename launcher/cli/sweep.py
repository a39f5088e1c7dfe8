"""The `sweep` command."""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.checkpoint.bucket.reading import is_run
from launcher.cli import flags
from launcher.compat.startup import start_tensorflow
from launcher.config.trees import Tree, merge
from launcher.core.console import log
from launcher.core.environment import place_of
from launcher.core.errors import InputError
from launcher.core.files import to_json
from launcher.distributed.hosts import membership
from launcher.models import registry
from launcher.reporting.summary import text_table

if TYPE_CHECKING:
    from launcher.sweep.space import Space

SEARCH_FLAGS = (
    "grid",
    "random",
    "trials",
    "random_seed",
    "seeds",
    "sampler",
    "halving",
    "parallel",
)


def add_command(commands: Any) -> None:
    """Add `sweep` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "sweep", sweep)
    flags.add_experiment(parser)
    flags.add_model_flags(parser)
    parser.add_argument(
        "--dir", help="the folder or URL of the trials (default: sweeps/EXPERIMENT)"
    )
    parser.add_argument("--json", action="store_true", help="print the ranking as JSON")
    add_search_flags(parser)


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    """Add `SEARCH_FLAGS`, which `submit` has too."""
    add = parser.add_argument_group("The search").add_argument
    add("--grid", action="append", default=[], metavar="KEY=A,B", help="try each of these values")
    add(
        "--random",
        action="append",
        default=[],
        metavar="KEY=DRAW",
        help="draw from uniform(A,B), loguniform(A,B), int(A,B) or choice(A,B,...)",
    )
    add("--trials", type=flags.at_least(1), help="the number of random configs to try")
    add("--random-seed", type=flags.at_least(0), default=0, help="the search's seed (default: 0)")
    add("--seeds", metavar="0,1,2", help="repeat each trial with these values of trainer.seed")
    add(
        "--sampler",
        choices=("random", "tpe"),
        help="tpe learns from earlier trials (default: random)",
    )
    add(
        "--halving",
        type=flags.at_least(2),
        metavar="N",
        help="successive halving: keep the best 1 in N trials, train them N times as long, repeat",
    )
    add(
        "--parallel",
        type=flags.at_least(1),
        help="how many trials share a machine at once (default: one per GPU)",
    )


def sweep(arguments: argparse.Namespace) -> int:
    """Search for the best config, and rank the results. The same command resumes it."""
    name, request = registry.canonical(arguments.experiment), flags.request_of(arguments)
    space = space_of(arguments)
    root = place_of(arguments.dir or Path("sweeps", registry.short_name(name)), "--dir")
    if is_run(root) or membership().count > 1:
        raise InputError(
            f"Start a sweep as one process, with a --dir that is not itself a run: {root}."
        )
    start_tensorflow()
    from launcher.sweep.search import Search, Sweep

    given = flags.forwarded(arguments, ("config", "data", "load", "trust_code", "set"))
    options = arguments.halving, arguments.sampler == "tpe", arguments.parallel
    result = Sweep(Search(name, request, given, space, root, *options)).run()
    if arguments.json:
        print(to_json(result.rows).decode())
        log.info("%s", "\n".join(result.verdict))
    else:
        print(text_table(result.table), "", *result.verdict, sep="\n")
    return int(result.has_failed)


def space_of(arguments: argparse.Namespace) -> "Space":
    """Return the search space of the flags and the config. It needs no data."""
    from launcher.config.files import read_assignment
    from launcher.config.resolve import SEARCH_SPACE, config_class, merge_layers, resolve
    from launcher.config.schema import DatasetSettings, ModelSettings
    from launcher.config.settings import rename_aliases
    from launcher.sweep import tpe
    from launcher.sweep.space import SpaceFlags, read_section

    experiment, layers = registry.find(arguments.experiment), flags.request_of(arguments).layers
    schema = config_class(experiment.DatasetSettings, experiment.Settings)
    section = None
    for layer in layers:
        section = merge(section, layer.get(SEARCH_SPACE, section))
    dataset = merge_layers(schema, [experiment.defaults, *layers])["dataset"]
    keys = {key: dataset.get(key) for key in ("folds", "fold")} if isinstance(dataset, dict) else {}
    folds = resolve(config_class(DatasetSettings, ModelSettings), [{"dataset": keys}]).dataset
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(SpaceFlags)}
    space = SpaceFlags(**given).read(
        read_section(section, schema), folds.folds if folds.fold is None else None
    )
    if arguments.data and {"dataset.path", "dataset.name"} & {*space.grid, *space.drawn}:
        raise InputError("--data would override the data that is swept. Leave it out.")
    swept: Tree = {}
    for assignment in space.trials(space.random_draws()[0])[0].assignments:
        swept = merge(swept, read_assignment(assignment, "swept"))
    rename_aliases(schema, swept)  # This refuses a key that is swept under both its names.
    if arguments.sampler == "tpe":
        tpe.check(space)
    return space
