"""What a tracker is given, and which trackers there are."""

import os
from typing import Any, NamedTuple, Protocol, TypedDict

from launcher.core.errors import InputError
from launcher.core.extras import require_extra


class About(TypedDict):
    """A run. `id` stays the same at every start, and `config` is nested."""

    id: str
    name: str
    experiment: str
    config: dict[str, Any]


class Point(TypedDict):
    """All that one step has logged. `pictures` has the paths of PNG files."""

    step: int
    time: float
    values: dict[str, float]
    pictures: dict[str, str]


class Tracker(Protocol):
    """A service that shows runs. It lives in a process of its own, and may raise or hang.

    The calls are `open`, any number of `log`, and `close`. After an error they begin again with
    `open`, in a new process.
    """

    def open(self, about: About) -> int:
        """Find the run or make it, record its config, and return the last step that it has."""

    def log(self, points: list[Point]) -> str | None:
        """Add points, whose steps rise and follow all that the run has. Name what was left out."""

    def close(self, state: str, scores: dict[str, float]) -> None:
        """Record the final `scores`, and that the run is finished, stopped or failed."""


class TrackerKind(NamedTuple):
    """A tracker. Its name in `TRACKERS` is also that of its package and of its extra."""

    implementation: str  # module:Class
    needs: tuple[str, ...]  # environment variables
    cure: str  # for any error, whose own text may hold a secret


TRACKERS = {
    "mlflow": TrackerKind(
        "launcher.callbacks.trackers.mlflow_tracker:MLflowTracker",
        ("MLFLOW_TRACKING_URI",),
        "Check MLFLOW_TRACKING_URI, its credentials and MLFLOW_EXPERIMENT_NAME.",
    ),
    "wandb": TrackerKind(
        "launcher.callbacks.trackers.wandb_tracker:WandbTracker",
        (),
        "Check WANDB_API_KEY and WANDB_BASE_URL, or set WANDB_MODE=offline.",
    ),
}


def check_tracker(name: str) -> None:
    """Raise `InputError` if a tracker's package or address is missing."""
    require_extra(name, name, "trainer.trackers")
    for variable in TRACKERS[name].needs:
        if not os.environ.get(variable):
            raise InputError(f"trainer.trackers: {name} needs its server's address in {variable}.")
