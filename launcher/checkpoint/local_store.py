"""The `RunStore` of a folder on a mounted disk."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.checkpoint import contents, journal
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.bucket.unpack import unpack
from launcher.checkpoint.checkpoints import (
    Checkpoints,
    add_checkpoint,
    read_newest,
    read_oldest,
)
from launcher.checkpoint.folder import CONFIG, LOG, STATUS, RunFolder, progress_of
from launcher.checkpoint.fork import inherit
from launcher.checkpoint.history import with_rows
from launcher.checkpoint.names import MANIFEST, PROGRESS, copy_of
from launcher.checkpoint.repair import go_back, replace_best, resume
from launcher.checkpoint.resume_state import ResumeState, run_id_of
from launcher.checkpoint.store import Start
from launcher.core import console, crashes
from launcher.core.errors import Failure
from launcher.core.files import to_json
from launcher.core.train_state import Snapshot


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

    def manifest(self) -> dict[str, Any]:
        if not self._folder.is_run():
            return {}
        return reading.read(self._folder.path, lambda run: RunFolder(run.path).manifest())

    def restore(self, repair: bool) -> ResumeState:
        folder = self._folder
        if not folder.is_run():
            return ResumeState()
        if folder.is_packed():  # under the lock it would have been unpacked
            return reading.read(folder.path, lambda run: LocalStore(run.path).restore(False))
        manifest = folder.manifest()
        saved = resume(folder) if repair else read_newest(folder.path)
        if not saved:
            return ResumeState(run_id=run_id_of(manifest))
        arrays, state = saved
        config, state = folder.read(CONFIG), with_rows(folder, state)
        return ResumeState(manifest, config, state, arrays, run_id_of(manifest))

    def begin(self, start: Start) -> None:
        self._start = start
        if not (start.force and self._folder.is_run()):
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
        arrays, state = snapshot
        best, step = state["best"], progress_of(state)["global_step"]
        is_new_best = best and best["global_step"] == step and best != self._folder.best()
        best_name = best["name"] if is_new_best else None
        files = files | self._start.history.files_for_commit(state) | {STATUS: self._status(state)}
        Checkpoints(self._folder.path).commit(arrays, state, files, best_name, _keep(self._start))

    def checkpoint_from(self, step: int) -> Snapshot:
        if saved := read_oldest(self._folder.path, step):
            return Snapshot(*saved)
        raise Failure(
            f"{self._folder.path}: has no good checkpoint of this epoch to go back to. Start the "
            "same command again."
        )

    def roll_back(self, snapshot: Snapshot) -> None:
        folder, history = self._folder, self._start.history
        with folder.changing() as change:
            go_back(change, folder, snapshot)
            change.write(STATUS, self._status(snapshot.state))
        history.rewind(snapshot.state)
        history.open(folder.path, self._segment_bytes)

    def show_progress(self, progress: dict[str, Any]) -> None:
        if self.is_open:
            self._folder.show_progress(progress)

    def best(self) -> dict[str, Any] | None:
        return self._folder.best()

    def finish(self, start: Start) -> bool:
        if not self.is_open and self._folder.read(STATUS, {}).get("state") == "finished":
            return False
        Checkpoints(self._folder.path).prune(_keep(start))
        contents.zip_pictures(self._folder)
        self._folder.set_status("finished", max_epochs=start.max_epochs)
        return True

    def abort(self, state: str, reason: str) -> bool:
        if self.is_open:
            self._folder.set_status(state, reason)
        return self.is_open

    def _open(self) -> None:
        """Write the manifest, the config and the status. A new run also removes an earlier one."""
        folder, start = self._folder, self._start
        folder.create()
        with folder.changing() as change:
            if start.inherited:
                change.remove(contents.own_files(folder))
                inherit(change, start.inherited, keeps_best=bool(start.state["best"]))
            elif start.state:
                change.remove(filter(contents.PARTIAL.fullmatch, journal.names(folder.path)))
                self._pictures = {match[2] for match in contents.own_pictures(folder)}
                if start.state["best"] != folder.best():
                    replace_best(change, folder, start.state["best"])
            else:
                change.remove(contents.own_files(folder))
            files = {MANIFEST: to_json(start.manifest), CONFIG: to_json(start.config)}
            files |= {copy_of(name): content for name, content in files.items()}
            if self._held:
                snapshot, held_files = self._held
                add_checkpoint(change, *snapshot, kept=[progress_of(snapshot.state)["global_step"]])
                files |= held_files
            files[STATUS] = self._status(start.state)
            for name, content in files.items():
                change.write(name, content)
        self._held, self.is_open = None, True
        if start.inherited:  # TMPDIR may be memory
            shutil.rmtree(start.inherited, ignore_errors=True)
        start.history.open(folder.path, self._segment_bytes)
        console.attach_log(folder.path / LOG)
        crashes.report_to(folder.path / LOG, folder.path / PROGRESS)

    def _status(self, state: dict[str, Any]) -> bytes:
        """Give the status.json that goes into one commit with `state`."""
        self._pictures.update(state.get("history", {}).get("pictures", ()))
        status = {"state": "running", "time": time.time(), "max_epochs": self._start.max_epochs}
        return to_json(status | progress_of(state) | {"pictures": sorted(self._pictures)})


def _keep(start: Start) -> int:
    return start.config["trainer"]["max_to_keep"]
