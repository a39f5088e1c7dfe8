"""Choosing the checkpoint to resume from, and making the rest of the folder agree with it."""

import json
import uuid
from pathlib import Path

from launcher.checkpoint import contents, history, journal
from launcher.checkpoint.checkpoints import (
    PARTS,
    Checkpoints,
    Damaged,
    add_checkpoint,
    copy_checkpoint,
    pointer,
    read_stored,
)
from launcher.checkpoint.folder import COPIED, STATS, STATUS, RunFolder
from launcher.checkpoint.names import PICTURES
from launcher.checkpoint.records import Best, CheckpointState, Snapshot
from launcher.core.console import log
from launcher.core.errors import Failure, listing
from launcher.core.files import to_json


def newest_after_repair(folder: RunFolder) -> Snapshot | None:
    """Return the newest good checkpoint, with the folder brought back to it.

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
            arrays, state = checkpoints.read(f"model-{step}")
        except Damaged as error:
            damaged[f"model-{step}"] = error
        else:
            return Snapshot(arrays, _repair(folder, history.with_rows(folder, state), damaged))
    if damaged or checkpoints.best_names() or (folder.path / STATS).exists():
        reasons = [f"{name}: {reason}" for name, reason in damaged.items()]
        raise Failure(
            f"{folder.path} has no readable checkpoint to resume from. Nothing was "
            f"changed.{listing(reasons)}\nRestore the files, start from the best checkpoint with "
            "--load in another --dir, or start over with --force."
        )
    return None


def go_back(change: journal.Transaction, folder: RunFolder, snapshot: Snapshot) -> None:
    """Make `snapshot` the newest checkpoint, and remove all that came after its step."""
    state = snapshot.state
    add_checkpoint(change, snapshot, [state.step])
    later = (step for step in Checkpoints(folder.path).steps() if step > state.step)
    change.remove(f"model-{step}{suffix}" for step in later for suffix in PARTS)
    history.withdraw(change, state)
    _forget_what_follows(change, folder, state)


def replace_best(change: journal.Transaction, folder: RunFolder, best: Best | None) -> None:
    """Make the best copy that of `best`. The copy that was there is set aside, not deleted."""
    for name in {record.name for record in (folder.status().best, best) if record}:
        try:
            read_stored(folder.path / name)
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
    if best and (found := Checkpoints(folder.path).that_scored(best)):
        copy_checkpoint(folder.path / found[0], change.staging / best.name)
        log.warning("%s is restored from %s.", best.name, Path(found[0]).name)


def _repair(
    folder: RunFolder, state: CheckpointState, damaged: dict[str, Damaged]
) -> CheckpointState:
    """Make the folder agree with `state`, in one commit.

    Returns the state, without its best score if that checkpoint is lost.
    """
    best, status = state.best, folder.status()
    found = Checkpoints(folder.path).that_scored(best) if best else None
    if best and not found:
        log.warning(
            "No good copy of the best checkpoint is left. The next evaluation takes its place."
        )
        state = state.replace(best=None)
    if best and found and state.made_under.scores_compare_with(folder.manifest(), folder.config()):
        copy_is_right = found[0] == best.name
    else:
        best, copy_is_right = None, not status.best

    rows, has_status = to_json(state.history.rows), status.global_step is not None
    is_ahead = (status.global_step or 0) > state.step or (status.epochs or 0) > state.cursor.epochs
    rolls_back = bool(damaged) or is_ahead
    files_are_right = (
        has_status and status.best == best and folder.read(STATS, []) == json.loads(rows)
    )
    logs_are_right = not history.goes_beyond(folder.path, state)
    if copy_is_right and files_are_right and logs_are_right and not rolls_back:
        return state
    with folder.changing() as change:
        for name, reason in damaged.items():
            log.warning(
                "%s is damaged (%s). It is set aside in damaged/, and model-%d is used.",
                name,
                reason,
                state.step,
            )
            _set_aside(change, name, contents.DAMAGED)
        history.withdraw(change, state)
        if rolls_back:
            _forget_what_follows(change, folder, state)
            status = status.replace(state="stopped", reason=f"rolled back to step {state.step}")
        if not copy_is_right:
            replace_best(change, folder, best)
        if state.history.rows:
            change.write(STATS, rows)
        else:
            change.remove([STATS])
        if not has_status and state.history.pictures:
            status = status.replace(pictures=state.history.pictures)
        change.write(STATUS, to_json(status.at(state).replace(best=best).stored()))
    return state


def _forget_what_follows(
    change: journal.Transaction, folder: RunFolder, state: CheckpointState
) -> None:
    """Remove the events and the pictures of the steps that will be trained again."""
    events = history.commit_events_after(folder.path, state)
    change.remove(name for name, is_later in events.items() if is_later)
    pictures = contents.own_pictures(folder)
    change.remove(
        f"{PICTURES}/{found[0]}" for found in pictures if int(found[1]) > state.cursor.epochs
    )
    if contents.has_own_zip(folder):
        change.remove([contents.ZIP])
    kept = [step for step in Checkpoints(folder.path).whole_steps() if step <= state.step]
    change.write(journal.POINTER, pointer(kept))


def _set_aside(change: journal.Transaction, name: str, subfolder: str) -> bool:
    """Move a checkpoint into `subfolder`, and tell whether any part of it was there."""
    place = f"{subfolder}/{name}-{uuid.uuid4().hex[:8]}"
    files = [name + suffix for suffix in PARTS if (change.folder / (name + suffix)).exists()]
    for file in files:
        change.move(file, f"{place}/{file}")
    return bool(files)
