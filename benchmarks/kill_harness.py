"""Stop runs, `predict` and a sweep at seeded random moments, half of them with SIGKILL, and compare
each with an undisturbed one.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import launcher  # noqa: F401  # before TensorFlow
from tests.harness import kill_scenarios
from tests.harness.command_kills import COMMANDS, harass_command
from tests.harness.kills import Tally, harass

SCENARIOS = kill_scenarios.SCENARIOS | COMMANDS


def shares(names: list[str], stops: int) -> collections.Counter[str]:
    """Deal the stops out in pairs, of which one is a SIGKILL, by the scenarios' weights."""
    heaviest = max(SCENARIOS[name].weight for name in names)
    turns = [name for turn in range(heaviest) for name in names if SCENARIOS[name].weight > turn]
    return collections.Counter(2 * list(itertools.islice(itertools.cycle(turns), stops // 2)))


def keep_to_one_cpu(free: multiprocessing.Queue) -> None:
    """Thread pools that compete for the CPUs are several times slower."""
    os.sched_setaffinity(0, [free.get()])


def in_scratch_folder(name: str, stops: int, seed: int) -> Tally:
    with tempfile.TemporaryDirectory() as folder:
        try:
            stop = harass_command if name in COMMANDS else harass
            tally = stop(name, stops, seed, Path(folder))
        except Exception as error:  # so that the other scenarios still report
            tally = Tally(problems=[f"{type(error).__name__}: {str(error)[-2000:]}"])
    print(
        f"{name}: {tally.stops.total()} stops ({tally.in_training} in training) of {tally.runs} "
        f"runs, resumed at {len(tally.resumed_at)} different steps: "
        f"{tally.problems or 'bit-identical'}",
        flush=True,
    )
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SCENARIOS)}")
    parser.add_argument("--stops", type=int, default=1000, help="of all scenarios together")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    names = arguments.names or list(SCENARIOS)
    if arguments.stops < 2 * len(names):
        parser.error(f"{len(names)} scenarios need --stops {2 * len(names)} or more")
    stops = shares(names, arguments.stops)

    context, cpus = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    free = context.Queue()
    for cpu in cpus:
        free.put(cpu)
    with ProcessPoolExecutor(len(cpus), context, keep_to_one_cpu, (free,)) as pool:
        seeds = itertools.repeat(arguments.seed)
        tallies = list(pool.map(in_scratch_folder, stops, stops.values(), seeds))
    signals = sum((tally.stops for tally in tallies), collections.Counter())
    problems = sum(len(tally.problems) for tally in tallies)
    print(
        f"{signals.total()} stops ({sum(tally.in_training for tally in tallies)} in training), "
        f"{dict(signals)}; {sum(tally.runs for tally in tallies)} runs; {problems} problems"
    )
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
