"""`RunStore`, which is where a run is kept, and the store of a local folder."""

import contextlib
import dataclasses
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from launcher.checkpoint import contents, journal
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.bucket.reading import unpack
from launcher.checkpoint.checkpoints import Checkpoints, add_checkpoint
from launcher.checkpoint.folder import CONFIG, LOG, STATUS, RunFolder
from launcher.checkpoint.fork import inherit
from launcher.checkpoint.history import RunHistory, with_rows
from launcher.checkpoint.names import MANIFEST, PROGRESS, copy_of
from launcher.checkpoint.records import (
    Best,
    CheckpointState,
    Manifest,
    ResumeState,
    Snapshot,
    Status,
)
from launcher.checkpoint.repair import go_back, newest_after_repair, replace_best
from launcher.config.trees import Tree
from launcher.core import console, crashes
from launcher.core.errors import Failure
from launcher.core.files import to_json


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
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)  # that the run lacks so far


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
        """Return whether any start has begun here."""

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
        """Return the record of the best score, as `MinSaver` made it."""

    def keep_one_checkpoint(self) -> None:
        """Drop the older checkpoints, except the best."""

    def finish(self, launch: LaunchRecord) -> bool:
        """Mark the run as finished. Returns False if it already was, and this start did nothing."""

    def abort(self, state: str, reason: str) -> bool:
        """Mark the run as stopped or failed. Returns False if this start had written nothing."""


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

    def keep_one_checkpoint(self) -> None:
        pass

    def finish(self, launch: LaunchRecord) -> bool:
        return False

    def abort(self, state: str, reason: str) -> bool:
        return False


class LocalStore:
    """Keeps a run in the folder `path`. `RunStore` documents the methods.

    The history and the events each begin another file after `segment_bytes`.
    """

    def __init__(self, path: Path, segment_bytes: int = 32 << 20) -> None:
        self._segment_bytes = segment_bytes
        self.location = self.workspace = str(path)
        self._folder = RunFolder(path)
        self._pictures: set[str] = set()
        self.is_open = False  # whether this start has written
        # A commit that came while the folder still held the run to be replaced.
        self._held: tuple[Snapshot, dict[str, bytes]] | None = None

    @contextlib.contextmanager
    def claim(self, lock: bool) -> Iterator[None]:
        try:
            self._folder.claim(lock)
            if lock and self._folder.is_packed():
                unpack(self._folder)
            yield
        finally:
            self._folder.release()

    def holds_a_run(self) -> bool:
        return self._folder.is_run()

    def manifest(self) -> Manifest | None:
        if not self._folder.is_run():
            return None
        return reading.read(self._folder.path, lambda run: RunFolder(run.path).manifest())

    def restore(self, repair: bool) -> ResumeState:
        folder = self._folder
        if not folder.is_run():
            return ResumeState()
        if folder.is_packed():  # under the lock it would have been unpacked
            return reading.read(folder.path, lambda run: LocalStore(run.path).restore(False))
        manifest = folder.manifest()
        saved = newest_after_repair(folder) if repair else Checkpoints(folder.path).newest()
        if not saved:
            return ResumeState(run_id=manifest.run_id)
        state = with_rows(folder, saved.state)
        examples = folder.examples(manifest.data.record)
        return ResumeState(
            manifest, folder.config(), state, saved.arrays, manifest.run_id, examples=examples
        )

    def begin(self, launch: LaunchRecord) -> None:
        self._launch = launch
        if not (launch.force and self._folder.is_run()):
            self._open()

    def confirm_first_step(self) -> None:
        if not self.is_open:
            self._open()

    def check(self) -> None:
        pass

    def commit(self, snapshot: Snapshot, files: dict[str, bytes]) -> None:
        if not self.is_open:
            self._held = snapshot, files
            return
        state, best = snapshot.state, snapshot.state.best
        best_name = (
            best.name if best and best.global_step == state.step and best != self.best() else None
        )
        files = files | self._launch.history.files_for_commit(state) | {STATUS: self._status(state)}
        Checkpoints(self._folder.path).commit(snapshot, files, best_name, _keep(self._launch))

    def checkpoint_from(self, step: int) -> Snapshot:
        if saved := Checkpoints(self._folder.path).oldest_from(step):
            return saved
        raise Failure(
            f"{self._folder.path}: has no good checkpoint of this epoch to go back to. Start the "
            "same command again."
        )

    def roll_back(self, snapshot: Snapshot) -> None:
        folder, history = self._folder, self._launch.history
        with folder.changing() as change:
            go_back(change, folder, snapshot)
            change.write(STATUS, self._status(snapshot.state))
        history.rewind(snapshot.state)
        history.open(folder.path, self._segment_bytes)

    def show_progress(self, progress: dict[str, Any]) -> None:
        if self.is_open:
            self._folder.show_progress(progress)

    def best(self) -> Best | None:
        return self._folder.status().best

    def keep_one_checkpoint(self) -> None:
        Checkpoints(self._folder.path).keep_one()

    def finish(self, launch: LaunchRecord) -> bool:
        if not self.is_open and self._folder.status().state == "finished":
            return False
        Checkpoints(self._folder.path).prune(_keep(launch))
        contents.zip_pictures(self._folder)
        self._folder.set_status("finished", max_epochs=launch.max_epochs)
        return True

    def abort(self, state: str, reason: str) -> bool:
        if self.is_open:
            self._folder.set_status(state, reason)
        return self.is_open

    def _open(self) -> None:
        """Write the manifest, the config and the status. A new run also removes an earlier one."""
        folder, launch = self._folder, self._launch
        folder.create()
        with folder.changing() as change:
            if launch.inherited:
                change.remove(contents.own_files(folder))
                inherit(change, launch.inherited, keeps_best=bool(launch.state.best))
            elif not launch.state.is_empty:
                change.remove(filter(contents.PARTIAL.fullmatch, journal.names(folder.path)))
                self._pictures = {match[2] for match in contents.own_pictures(folder)}
                if launch.state.best != self.best():
                    replace_best(change, folder, launch.state.best)
            else:
                change.remove(contents.own_files(folder))
            files = {MANIFEST: to_json(launch.manifest.stored()), CONFIG: to_json(launch.config)}
            files |= {copy_of(name): content for name, content in files.items()} | launch.files
            if self._held:
                snapshot, held_files = self._held
                add_checkpoint(change, snapshot, kept=[snapshot.state.step])
                files |= held_files
            files[STATUS] = self._status(launch.state)
            for name, content in files.items():
                change.write(name, content)
        self._held, self.is_open = None, True
        if launch.inherited:  # TMPDIR may be memory
            shutil.rmtree(launch.inherited, ignore_errors=True)
        launch.history.open(folder.path, self._segment_bytes)
        console.attach_log(folder.path / LOG)
        crashes.report_to(folder.path / LOG, folder.path / PROGRESS)

    def _status(self, state: CheckpointState) -> bytes:
        """Return the status.json that goes into one commit with `state`."""
        self._pictures.update(state.history.pictures)
        status = Status(state="running", time=time.time(), max_epochs=self._launch.max_epochs)
        return to_json(status.at(state).replace(pictures=sorted(self._pictures)).stored())


def _keep(launch: LaunchRecord) -> int:
    return launch.config["trainer"]["max_to_keep"]
