"""Stop runs at seeded random moments, half of them with SIGKILL, and compare each with an
undisturbed run.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

from tests.harness.buckets import Client, Server
from tests.harness.kills import TRAINERS, harass


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stops", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true", help="keep the runs in moto's S3")
    arguments = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        bucket = None
        if arguments.bucket:
            server = stack.enter_context(Server().running())
            os.environ.update(server.environment, LAUNCHER_LEASE_SECONDS="1")
            bucket = Client(server.environment)
        for place, trainer in enumerate(TRAINERS):
            pairs = len(range(place, arguments.stops // 2, len(TRAINERS)))
            counts, problems = harass(trainer, 2 * pairs, arguments.seed, Path(folder), bucket)
            runs = len(list(Path(folder).glob(f"{trainer}-*")))
            print(
                f"{trainer}: {runs} runs, stopped by {dict(counts)}: "
                f"{problems or 'all bit-identical'}",
                flush=True,
            )
            failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
