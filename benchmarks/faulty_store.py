"""Train into a bucket through a proxy with seeded faults, and compare with an undisturbed run."""

import argparse
import collections
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import launcher  # noqa: F401  # before TensorFlow
from tests.harness.buckets import Server
from tests.harness.faulty_proxy import Outcome, command, run_through_faults
from tests.harness.forked import Forked


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server().running() as server:
        undisturbed = Path(folder, "undisturbed")
        if Forked(command(undisturbed), Path(folder, "output.txt")).wait():
            raise RuntimeError(Path(folder, "output.txt").read_text())

        def run(seed: int) -> Outcome:
            outcome = run_through_faults(seed, server, undisturbed)
            print(f"{seed}: {outcome.statuses} {outcome.problems or 'bit-identical'}", flush=True)
            return outcome

        with ThreadPoolExecutor(3) as threads:  # A run mostly waits.
            seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
            outcomes = list(threads.map(run, seeds))
    met = sum((outcome.met for outcome in outcomes), collections.Counter())
    statuses = collections.Counter(status for outcome in outcomes for status in outcome.statuses)
    problems = sum(bool(outcome.problems) for outcome in outcomes)
    print(
        f"{len(outcomes)} runs met {met.total()} faults, in {len(met)} pairs of request and fault; "
        f"exit statuses {dict(statuses)}; {problems} with problems"
    )
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
