"""Where a step's time goes, by type of op.

python -m benchmarks.profile_ops EXPERIMENT [--eval] [flags of run]
"""

import argparse
import collections
import contextlib
import functools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from launcher.assembly.request import Request
from launcher.cli import flags
from launcher.compat.startup import start_tensorflow
from tests.harness.bare import bare_step

_STEPS = 5


@contextlib.contextmanager
def evaluation_step(name: str, request: Request) -> Iterator[tuple[Callable[..., Any], None]]:
    """Do as `bare_step` does, for a classifier's evaluation of one batch."""
    import tensorflow.compat.v1 as tfv1

    from launcher.dataflows.datasets.splits import Purpose
    from launcher.inference.evaluator import validation_evaluator
    from launcher.inference.trained import open_trained

    trained = open_trained(name, request, Purpose.EVAL_EXTERNAL)
    loader = validation_evaluator(trained.model)
    assert loader
    _, batch = next(loader.once())
    predictor = loader.predictor(trained.pretrained.weights, ["top1_error"])

    def step(**options: Any) -> None:
        traced = functools.partialmethod(tfv1.Session.run, **options)
        with mock.patch.object(tfv1.Session, "run", traced):
            predictor(*batch)

    with contextlib.closing(predictor):
        yield step, None


def print_profile(step: Callable[..., Any], nodes: int) -> None:
    import tensorflow.compat.v1 as tfv1

    seconds = []
    for _ in range(2 * _STEPS):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    by_type: dict[str, float] = collections.defaultdict(float)
    by_node: dict[str, float] = collections.defaultdict(float)
    for _ in range(_STEPS):
        metadata = tfv1.RunMetadata()
        step(options=tfv1.RunOptions(trace_level="SOFTWARE_TRACE"), run_metadata=metadata)
        for node in (
            node for device in metadata.step_stats.dev_stats for node in device.node_stats
        ):
            kind = re.search(r"= (\w+)\(", node.timeline_label)
            milliseconds = node.all_end_rel_micros / 1000 / _STEPS
            by_type[kind[1] if kind else node.node_name] += milliseconds
            by_node[node.node_name] += milliseconds
    print(f"step: {1000 * statistics.median(seconds):.1f} ms; ops: {sum(by_type.values()):.1f} ms")
    for totals, most in ((by_type, 20), (by_node, nodes)):
        for name, milliseconds in sorted(totals.items(), key=lambda item: -item[1])[:most]:
            print(f"{milliseconds:8.2f} ms {milliseconds / sum(totals.values()):5.0%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("--eval", action="store_true", help="profile a classifier's evaluation")
    parser.add_argument(
        "--nodes", type=int, default=0, help="also list this many of the slowest single ops"
    )
    flags.add_model_flags(parser)
    arguments = parser.parse_args()
    start_tensorflow()
    opened = evaluation_step if arguments.eval else bare_step
    with opened(arguments.experiment, flags.request_of(arguments)) as (step, _):
        print_profile(step, arguments.nodes)


if __name__ == "__main__":
    main()
