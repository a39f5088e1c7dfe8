"""The `sweep` command: one run folder and one process for each trial."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from launcher.assembly.request import Request
from launcher.checkpoint import places
from launcher.checkpoint.bucket.reading import is_run
from launcher.checkpoint.places import store_at
from launcher.cli import flags
from launcher.config.trees import Tree, merge
from launcher.core import console, signals
from launcher.core.console import log
from launcher.core.environment import Place, below, launcher_command, place_of
from launcher.core.errors import InputError
from launcher.core.files import to_csv, to_json
from launcher.distributed.hosts import membership
from launcher.models import registry
from launcher.reporting.summary import summarise, text_table
from launcher.sweep import FOLD, Slot, Trial, divide_machine, rank_trials, run_trials, trials


def add_command(commands: Any) -> None:
    """Add `sweep` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "sweep", sweep)
    flags.add_experiment(parser)
    flags.add_model_flags(parser)
    parser.add_argument(
        "--grid", action="append", default=[], metavar="KEY=A,B", help="try each of these values"
    )
    parser.add_argument(
        "--random",
        action="append",
        default=[],
        metavar="KEY=DRAW",
        help="draw from uniform(A,B), loguniform(A,B), int(A,B) or choice(A,B,...)",
    )
    parser.add_argument("--trials", type=flags.at_least(1), help="the number of random draws")
    parser.add_argument(
        "--random-seed",
        type=flags.at_least(0),
        default=0,
        help="the seed of the draws (default: 0)",
    )
    parser.add_argument(
        "--seeds", metavar="0,1,2", help="repeat each trial with these values of trainer.seed"
    )
    parser.add_argument(
        "--dir",
        type=lambda text: place_of(text, "--dir"),
        help="the folder or URL of the trials (default: sweeps/EXPERIMENT)",
    )
    parser.add_argument(
        "--parallel",
        type=flags.at_least(1),
        help="trials to run at once, which divide the GPUs among them (default: one per GPU)",
    )
    parser.add_argument("--json", action="store_true", help="print the ranking as JSON")


def sweep(arguments: argparse.Namespace) -> int:
    """Run a grid or a random search, and rank the results. The same command resumes it."""
    name, request = registry.canonical(arguments.experiment), flags.request_of(arguments)
    grid = [*arguments.grid, *_all_folds(name, request, arguments)]
    planned = trials(
        grid, arguments.random, arguments.trials, arguments.random_seed, arguments.seeds
    )
    root = arguments.dir or Path("sweeps", registry.short_name(name))
    if is_run(root) or membership().count > 1:
        raise InputError(
            f"A sweep runs on one host, and needs a --dir that is not itself a run: {root}."
        )
    swept_keys = {key for key, _ in planned[0].values}
    if request.data and swept_keys & {"dataset.path", "dataset.name"}:
        raise InputError("--data would override the data that is swept. Leave it out.")
    slots = divide_machine(request.gpu_ids(), arguments.parallel)
    _refuse_key_with_its_alias(name, planned[0])
    dry_run = _on_the_cpu(request, slots[0])
    waiting = [trial for trial in planned if _needs_running(name, dry_run, trial, root)]
    log.info("%d trials, %d to run, in %s", len(planned), len(waiting), root)
    command = [*launcher_command(), "run", arguments.experiment]
    command += flags.forwarded(arguments, ("config", "data", "load", "trust_code", "set"))
    with places.held(root) as logs, signals.deferred():
        failed = run_trials(command, waiting, slots, root, logs)
    ranking = rank_trials(planned, root, registry.find(name).best_mode)
    rows = [list(ranking[0]), *(list(row.values()) for row in ranking)]
    places.write_ranking(root, to_csv(rows))
    print(to_json(ranking).decode() if arguments.json else text_table(rows))
    return 1 if failed else 0


def _all_folds(name: str, request: Request, arguments: argparse.Namespace) -> list[str]:
    """Return a grid over the folds if the config has dataset.folds and picks none of them."""
    from launcher.config.resolve import config_class, merge_layers, resolve
    from launcher.config.schema import DatasetSettings, ModelSettings

    swept = {text.partition("=")[0].strip() for text in (*arguments.grid, *arguments.random)}
    if "dataset.folds" in swept:
        raise InputError("dataset.folds cannot be swept. Set it, and the sweep runs every fold.")
    schema = config_class(DatasetSettings, ModelSettings)
    section = merge_layers(schema, [registry.find(name).defaults, *request.layers])["dataset"]
    given = (
        {key: section.get(key) for key in ("folds", "fold")} if isinstance(section, dict) else {}
    )
    dataset = resolve(schema, [{"dataset": given}]).dataset
    if not dataset.folds or dataset.fold is not None or FOLD in swept:
        return []
    return [f"{FOLD}={','.join(map(str, range(dataset.folds)))}"]


def _refuse_key_with_its_alias(name: str, trial: Trial) -> None:
    """Raise InputError if a key is swept under both names, as one would override the other."""
    from launcher.config.files import read_assignment
    from launcher.config.resolve import config_class
    from launcher.config.settings import rename_aliases

    experiment = registry.find(name)
    swept: Tree = {}
    for assignment in trial.assignments:
        swept = merge(swept, read_assignment(assignment, "swept"))
    rename_aliases(config_class(experiment.DatasetSettings, experiment.Settings), swept)


def _on_the_cpu(request: Request, slot: Slot) -> Request:
    """Replace a slot's GPUs with CPU towers, so that this process opens no GPU."""
    assignments = list(request.set)
    if slot.gpus:
        assignments.append(f"trainer.cpu_towers={len(slot.gpus)}")
    return dataclasses.replace(request, set=assignments, gpus=())


def _needs_running(name: str, request: Request, trial: Trial, root: Place) -> bool:
    """Check the trial's config, data and graph, and return whether it is unfinished."""
    from launcher.engine.train import has_work_left

    place = below(root, trial.name)
    try:
        request = dataclasses.replace(request, set=[*request.set, *trial.assignments])
        with console.quietly():
            left = has_work_left(name, request, store_at(place))
    except InputError as error:
        raise InputError(
            f"No trial was started, because {trial.name} cannot run: {error}"
        ) from error
    return left or summarise(place).state != "finished"
