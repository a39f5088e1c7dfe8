"""The seam between training and the place where a run is kept."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, Protocol

from launcher.checkpoint.history import RunHistory
from launcher.checkpoint.records import Best, CheckpointState, Manifest, Snapshot
from launcher.config.trees import Tree
from launcher.core.arrays import Weights


@dataclasses.dataclass(frozen=True)
class ResumeState:
    """What earlier starts left, or what a new fork takes from its parent. Empty for a new run."""

    manifest: Manifest | None = None
    config: Tree = dataclasses.field(default_factory=dict)  # of the latest start
    state: CheckpointState = dataclasses.field(default_factory=CheckpointState)
    arrays: Weights = dataclasses.field(default_factory=dict)
    run_id: str = ""  # a run has one even before its first checkpoint
    is_new_fork: bool = False
    inherited: Path | None = None  # a new fork's first files, on the chief only


@dataclasses.dataclass(frozen=True)
class LaunchRecord:
    """What the store writes when a start begins."""

    manifest: Manifest
    config: Tree
    max_epochs: int
    state: CheckpointState  # that the start resumes from
    history: RunHistory  # the store opens it with its first write
    force: bool  # whether the start replaces the run that the store holds
    inherited: Path | None = None  # as in `ResumeState`


class RunStore(Protocol):
    """Where a run's commits go, and who holds the run.

    A start calls `claim`, `restore` and `begin`, then `confirm_first_step` and any number of
    `commit`, and at last `finish` or `abort`.
    """

    location: str  # as the user gave it
    workspace: str  # the local folder, once claimed, whose files are kept with the run

    def claim(self, lock: bool) -> contextlib.AbstractContextManager[None]:
        """Hold the run for the block. Raises `InputError` if it is held or is someone's data."""

    def holds_a_run(self) -> bool:
        """Tell whether any start has begun here."""

    def manifest(self) -> Manifest | None:
        """Return the manifest of the run that is here, if there is one."""

    def restore(self, repair: bool) -> ResumeState:
        """Read the newest good checkpoint. With `repair`, roll back all that came after it."""

    def begin(self, launch: LaunchRecord) -> None:
        """Record a start. One that replaces a run changes nothing until `confirm_first_step`."""

    def confirm_first_step(self) -> None:
        """With --force, delete the old run once the first step succeeds."""

    def check(self) -> None:
        """Raise `Failure` if no more can be committed. It is called after every step."""

    def commit(self, snapshot: Snapshot, files: dict[str, bytes]) -> None:
        """Add a checkpoint and `files`, all or none. If it set the best score, keep a copy."""

    def checkpoint_from(self, step: int) -> Snapshot:
        """Read the oldest good checkpoint of `step` or later."""

    def roll_back(self, snapshot: Snapshot) -> None:
        """Commit `snapshot`, which is of the current epoch, and withdraw all that followed it."""

    def show_progress(self, progress: dict[str, Any]) -> None:
        """Let `status` see `progress` for as long as this start holds the run. It never raises."""

    def best(self) -> Best | None:
        """Give the record of the best score, as `MinSaver` made it."""

    def finish(self, launch: LaunchRecord) -> bool:
        """Mark the run as finished. Gives False if it already was, and this start did nothing."""

    def abort(self, state: str, reason: str) -> bool:
        """Mark the run as stopped or failed. Gives False if this start had written nothing."""


@dataclasses.dataclass
class WorkerStore:
    """The store of a host that is not the chief. It holds nothing, and keeps nothing."""

    location: str
    workspace: str

    def claim(self, lock: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def holds_a_run(self) -> bool:
        return False

    def manifest(self) -> Manifest | None:
        return None

    def restore(self, repair: bool) -> ResumeState:
        return ResumeState()

    def begin(self, launch: LaunchRecord) -> None:
        pass

    def confirm_first_step(self) -> None:
        pass

    def check(self) -> None:
        pass

    def commit(self, snapshot: Snapshot, files: dict[str, bytes]) -> None:
        pass

    def checkpoint_from(self, step: int) -> Snapshot:
        return Snapshot({}, CheckpointState())

    def roll_back(self, snapshot: Snapshot) -> None:
        pass

    def show_progress(self, progress: dict[str, Any]) -> None:
        pass

    def best(self) -> Best | None:
        return None

    def finish(self, launch: LaunchRecord) -> bool:
        return False

    def abort(self, state: str, reason: str) -> bool:
        return False
