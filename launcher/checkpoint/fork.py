"""Copying a run as it was at one of its checkpoints, for another run to begin with."""

import shutil
import tempfile
from pathlib import Path

from launcher.checkpoint import contents, history, journal
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.checkpoints import (
    CHECKPOINT_PART,
    Checkpoints,
    Damaged,
    pointer,
    write_checkpoint,
)
from launcher.checkpoint.folder import STATS, RunFolder
from launcher.checkpoint.names import EXAMPLES, PICTURES
from launcher.checkpoint.records import Best, ForkOrigin, ForkPoint, ResumeState, Snapshot
from launcher.checkpoint.stubs import fetched
from launcher.config.trees import merge
from launcher.core.console import log
from launcher.core.environment import Place
from launcher.core.errors import Failure, InputError
from launcher.core.files import link, to_json


def copy_parent(source: Place, given_as: list[str], scratch: Path) -> ResumeState:
    """Return what a fork of a checkpoint, or of a run's newest, resumes from.

    The parent's history, pictures and best checkpoint are copied into `scratch`. The parent may be
    live, and is only read. `given_as` are the spellings of `source` to record.
    """

    def copy(opened: reading.Opened) -> ResumeState:
        folder, saved = _checkpoint_at(opened.path)
        location = opened.renamed(str(folder.path.resolve()))
        point = ForkPoint(run=location, global_step=saved.state.step, given_as=given_as)
        try:
            return _copy(folder, saved, point, Path(tempfile.mkdtemp(dir=scratch)))
        except OSError as error:
            raise Failure(
                f"{location}: cannot be copied into {tempfile.gettempdir()} ({error}). Free some "
                "space there, or set TMPDIR."
            ) from error

    return reading.read(source, copy)


def inherit(change: journal.Transaction, files: Path, keeps_best: bool) -> None:
    """Add the files that `copy_parent` copied to a new run's first change."""
    for path in files.rglob("*"):
        if path.is_file() and (keeps_best or not path.name.startswith(("min-", "max-"))):
            link(path, change.staging / path.relative_to(files))


def run_folder_of(path: Path) -> RunFolder:
    """Return the run that --fork names, by itself or by a checkpoint."""
    for folder in map(RunFolder, (path, path.parent)):
        if folder.is_run():
            return folder
    raise InputError(
        f"--fork {path}: is neither a run nor a checkpoint in a run's folder. To start from other "
        "weights, use --load."
    )


def _checkpoint_at(path: Path) -> tuple[RunFolder, Snapshot]:
    folder = run_folder_of(path)
    checkpoints = Checkpoints(folder.path)
    if folder.path == path:
        # A live run may drop the checkpoint that is being read.
        if saved := checkpoints.newest() or checkpoints.newest():
            return folder, saved
        raise InputError(f"--fork {path}: has no readable checkpoint yet. Train it first.")
    try:
        return folder, checkpoints.read(CHECKPOINT_PART.sub("", path.name))
    except Damaged as error:
        names = [*(f"model-{step}" for step in checkpoints.steps()), *checkpoints.best_names()]
        raise InputError(
            f"--fork {path}: cannot be read ({error}). The run has {', '.join(names) or 'none'}."
        ) from error


def _copy(folder: RunFolder, saved: Snapshot, point: ForkPoint, target: Path) -> ResumeState:
    manifest, config, (arrays, state) = folder.manifest(), folder.config(), saved
    position = state.history.replace(pictures=_copy_pictures(folder, state.cursor.epochs, target))
    state = state.replace(best=_copy_best(folder, state.best, target), history=position)
    write_checkpoint(target / f"model-{state.step}", Snapshot(arrays, state))
    if (start := state.decisions.epoch_start) is not None:  # a rollback may need that checkpoint
        first = Checkpoints(folder.path).oldest_from(start)
        if first and first.state.step < state.step:
            write_checkpoint(target / f"model-{first.state.step}", first)
    (target / journal.POINTER).write_bytes(pointer([state.step]))
    for name in filter(EXAMPLES.fullmatch, journal.names(folder.path)):
        (target / name).write_bytes(journal.read(folder.path, name))
    history.copy_logs(folder.path, state, target)
    state = history.with_rows(folder, state)
    if state.history.rows:
        (target / STATS).write_bytes(to_json(state.history.rows))

    length = {"trainer": {"max_epochs": config["trainer"]["max_epochs"]}}
    inherited = merge(state.made_under.config_for_use(manifest, config), length)
    lineage = [*(manifest.fork.lineage if manifest.fork else ()), point]
    earlier = [start for start in manifest.starts[1:] if start.global_step < state.step]
    manifest = manifest.replace(
        starts=[manifest.starts[0], *earlier], fork=ForkOrigin(config=inherited, lineage=lineage)
    )
    examples = folder.examples(manifest.data.record)
    return ResumeState(
        manifest, inherited, state, arrays, is_new_fork=True, inherited=target, examples=examples
    )


def _copy_best(folder: RunFolder, best: Best | None, target: Path) -> Best | None:
    """Copy the checkpoint that scored `best`. Return `best`, or None if that checkpoint is gone."""
    if best and (found := Checkpoints(folder.path).that_scored(best)):
        write_checkpoint(target / best.name, found[1])
        return best
    if best:
        log.warning(
            "%s no longer has the best checkpoint as of that step. The fork's next evaluation "
            "takes its place.",
            folder.path,
        )
    return None


def _copy_pictures(folder: RunFolder, epochs: int, target: Path) -> list[str]:
    """Copy the pictures of the first `epochs`, and return the names of all the run's pictures."""
    matches = contents.own_pictures(folder)
    for match in matches:
        if int(match[1]) <= epochs:
            name = Path(PICTURES, match[0])
            (target / PICTURES).mkdir(exist_ok=True)
            shutil.copyfile(fetched(folder.path / name), target / name)
    return sorted({match[2] for match in matches})
