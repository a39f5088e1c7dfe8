"""Choosing the checkpoint to resume from, and making the rest of the folder agree with it."""

import json
import uuid
from typing import Any

from launcher.checkpoint import contents, history, journal
from launcher.checkpoint.bundle import Damaged
from launcher.checkpoint.checkpoints import (
    PARTS,
    Checkpoints,
    Saved,
    add_checkpoint,
    copy_checkpoint,
    pointer,
    read_best,
    read_checkpoint,
)
from launcher.checkpoint.folder import CONFIG, COPIED, STATS, STATUS, RunFolder, progress_of
from launcher.checkpoint.names import COMMIT_EVENTS, PICTURES
from launcher.checkpoint.provenance import scores_still_count
from launcher.core.console import log
from launcher.core.errors import Failure, listing
from launcher.core.files import to_json
from launcher.core.train_state import Snapshot


def resume(folder: RunFolder) -> Saved | None:
    """Give the newest good checkpoint, with the folder brought back to it.

    None if there has never been one.
    """
    journal.recover(folder.path)
    for name in filter(folder.is_lost, COPIED):
        folder.write(name, folder.read(name))
        log.warning("%s was damaged or missing, and is restored from its copy.", folder.path / name)
    checkpoints = Checkpoints(folder.path)
    damaged: dict[str, Damaged] = {}
    for step in checkpoints.steps():
        try:
            arrays, state = read_checkpoint(folder.path / f"model-{step}")
        except Damaged as error:
            damaged[f"model-{step}"] = error
        else:
            return arrays, _repair(folder, history.with_rows(folder, state), damaged)
    if damaged or checkpoints.best_names() or (folder.path / STATS).exists():
        reasons = [f"{name}: {reason}" for name, reason in damaged.items()]
        raise Failure(
            f"{folder.path} has no readable checkpoint to resume from. Nothing was "
            f"changed.{listing(reasons)}\nRestore the files, start from the best checkpoint with "
            "--load in another --dir, or start over with --force."
        )
    return None


def go_back(change: journal.Change, folder: RunFolder, snapshot: Snapshot) -> None:
    """Make `snapshot` the newest checkpoint, and remove all that came after its step."""
    arrays, state = snapshot
    progress = progress_of(state)
    step = progress["global_step"]
    add_checkpoint(change, arrays, state, [step])
    later = (later for later in Checkpoints(folder.path).steps() if later > step)
    change.remove(f"model-{number}{suffix}" for number in later for suffix in PARTS)
    history.withdraw(change, state)
    _forget_what_follows(change, folder, step, progress["epochs"])


def replace_best(change: journal.Change, folder: RunFolder, best: dict[str, Any] | None) -> None:
    """Make the best copy that of `best`. The copy that was there is set aside, not deleted."""
    for name in {record["name"] for record in (folder.best(), best) if record}:
        try:
            read_checkpoint(folder.path / name)
        except Damaged as error:
            if _set_aside(change, name, contents.DAMAGED):
                log.warning(
                    "%s is damaged (%s), and is set aside in %s/.", name, error, contents.DAMAGED
                )
        else:
            _set_aside(change, name, contents.SUPERSEDED)
            log.warning(
                "%s is no longer the run's best, and is set aside in %s/.",
                name,
                contents.SUPERSEDED,
            )
    if best and (found := read_best(folder.path, best)):
        copy_checkpoint(found[0], change.staging / best["name"])
        log.warning("%s is restored from %s.", best["name"], found[0].name)


def _repair(
    folder: RunFolder, state: dict[str, Any], damaged: dict[str, Damaged]
) -> dict[str, Any]:
    """Make the folder agree with `state`, in one commit.

    Gives the state, less a best score whose weights are lost.
    """
    best = state["best"]
    found = read_best(folder.path, best) if best else None
    if best and not found:
        log.warning(
            "No good copy of the best checkpoint is left. The next evaluation takes its place."
        )
        state = state | {"best": None}
    if found and scores_still_count(state, folder.manifest(), folder.read(CONFIG)):
        copy_is_right = found[0] == folder.path / best["name"]
    else:
        best, copy_is_right = None, not folder.best()

    status, rows = folder.read(STATUS, {}), to_json(state["history"]["rows"])
    progress = progress_of(state) | {"best": best}
    rolls_back = bool(damaged) or any(
        status.get(name, 0) > progress[name] for name in ("global_step", "epochs")
    )
    files_are_right = (
        status and folder.best() == best and folder.read(STATS, []) == json.loads(rows)
    )
    logs_are_right = not history.goes_beyond(folder.path, state)
    if copy_is_right and files_are_right and logs_are_right and not rolls_back:
        return state
    with folder.changing() as change:
        for name, reason in damaged.items():
            step = progress["global_step"]
            log.warning(
                "%s is damaged (%s). It is set aside in damaged/, and model-%d is used.",
                name,
                reason,
                step,
            )
            _set_aside(change, name, contents.DAMAGED)
        history.withdraw(change, state)
        if rolls_back:
            _forget_what_follows(change, folder, progress["global_step"], progress["epochs"])
            status |= {
                "state": "stopped",
                "reason": f"rolled back to step {progress['global_step']}",
            }
        if not copy_is_right:
            replace_best(change, folder, best)
        if state["history"]["rows"]:
            change.write(STATS, rows)
        else:
            change.remove([STATS])
        if not folder.read(STATUS, {}) and "pictures" in state["history"]:
            status["pictures"] = state["history"]["pictures"]
        change.write(STATUS, to_json(status | progress))
    return state


def _forget_what_follows(change: journal.Change, folder: RunFolder, step: int, epochs: int) -> None:
    """Remove the pictures, and the events of format 1, of the steps that will be trained again."""
    events = filter(None, map(COMMIT_EVENTS.fullmatch, journal.names(folder.path)))
    change.remove(match[0] for match in events if (int(match[1]), int(match[2])) > (step, epochs))
    change.remove(
        f"{PICTURES}/{match[0]}"
        for match in contents.own_pictures(folder)
        if int(match[1]) > epochs
    )
    if contents.has_own_zip(folder):
        change.remove([contents.ZIP])
    change.write(
        journal.POINTER,
        pointer([kept for kept in Checkpoints(folder.path).whole_steps() if kept <= step]),
    )


def _set_aside(change: journal.Change, name: str, subfolder: str) -> bool:
    """Move a checkpoint into `subfolder`, and tell whether any part of it was there."""
    place = f"{subfolder}/{name}-{uuid.uuid4().hex[:8]}"
    files = [name + suffix for suffix in PARTS if (change.folder / (name + suffix)).exists()]
    for file in files:
        change.move(file, f"{place}/{file}")
    return bool(files)
