"""Copying a run as it was at one of its checkpoints, for another run to begin with."""

import dataclasses
import shutil
import tempfile
from pathlib import Path
from typing import Any

from launcher.checkpoint import contents, history, journal, provenance
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.bundle import CHECKPOINT_PART, Damaged
from launcher.checkpoint.checkpoints import (
    Checkpoints,
    Saved,
    pointer,
    read_best,
    read_checkpoint,
    read_newest,
    read_oldest,
    write_checkpoint,
)
from launcher.checkpoint.folder import CONFIG, STATS, RunFolder, progress_of
from launcher.checkpoint.names import COMMIT_EVENTS, PICTURES
from launcher.checkpoint.resume_state import ResumeState
from launcher.checkpoint.stubs import fetched
from launcher.config.trees import Tree, merge
from launcher.core.console import log
from launcher.core.decisions import Decisions
from launcher.core.errors import Failure, InputError
from launcher.core.files import link, to_json
from launcher.core.paths import Place


@dataclasses.dataclass(frozen=True)
class Parent:
    """A run as of one checkpoint.

    Attributes:
        location: The run's absolute path or its URL.
        config: What the checkpoint was trained under, with the run's present length and data path.
        resume_state: What the run itself would resume from there.
        files: A folder with its checkpoints, history and pictures up to there.
    """

    location: str
    config: Tree
    resume_state: ResumeState
    files: Path


def copy_parent(source: Place, scratch: Path) -> Parent:
    """Read a checkpoint, or a run's newest, and copy what goes with it into a folder in `scratch`.

    The run may be live, and is only read.
    """

    def copy(opened: reading.Opened) -> Parent:
        folder, saved = _checkpoint_at(opened.path)
        location = opened.renamed(str(folder.path.resolve()))
        try:
            return _copy(folder, saved, location, Path(tempfile.mkdtemp(dir=scratch)))
        except OSError as error:
            raise Failure(
                f"{location}: cannot be copied into {tempfile.gettempdir()} ({error}). Free some "
                "space there, or set TMPDIR."
            ) from error

    return reading.read(source, copy)


def inherit(change: journal.Change, files: Path, keeps_best: bool) -> None:
    """Add the `files` of a `Parent` to a new run's first change."""
    for path in files.rglob("*"):
        if path.is_file() and (keeps_best or not path.name.startswith(("min-", "max-"))):
            link(path, change.staging / path.relative_to(files))


def run_folder_of(path: Path) -> RunFolder:
    """Give the run that --fork names, by itself or by a checkpoint."""
    for folder in map(RunFolder, (path, path.parent)):
        if folder.is_run():
            return folder
    raise InputError(
        f"--fork {path}: is neither a run nor a checkpoint in a run's folder. To start from other "
        "weights, use --load."
    )


def _checkpoint_at(path: Path) -> tuple[RunFolder, Saved]:
    folder = run_folder_of(path)
    folder.manifest()
    if folder.path == path:
        # A live run may drop the checkpoint that is being read.
        if saved := read_newest(path) or read_newest(path):
            return folder, saved
        raise InputError(f"--fork {path}: has no readable checkpoint yet. Train it first.")
    try:
        return folder, read_checkpoint(folder.path / CHECKPOINT_PART.sub("", path.name))
    except Damaged as error:
        checkpoints = Checkpoints(folder.path)
        names = [*(f"model-{step}" for step in checkpoints.steps()), *checkpoints.best_names()]
        raise InputError(
            f"--fork {path}: cannot be read ({error}). The run has {', '.join(names) or 'none'}."
        ) from error


def _copy(folder: RunFolder, saved: Saved, location: str, target: Path) -> Parent:
    manifest, config = folder.manifest(), folder.read(CONFIG)
    arrays, state = saved
    step = progress_of(state)["global_step"]
    state = state | {"best": _copy_best(folder, state["best"], target)}
    state["history"] = state["history"] | {"pictures": _copy_pictures(folder, state, target)}
    write_checkpoint(target / f"model-{step}", arrays, state)
    start = Decisions.of(state).epoch_start
    if start is not None and (first := read_oldest(folder.path, start)):
        first_step = progress_of(first[1])["global_step"]
        if first_step < step:
            write_checkpoint(target / f"model-{first_step}", *first)
    (target / journal.POINTER).write_bytes(pointer([step]))
    state = _copy_history(folder, state, target)

    facts = provenance.facts_of(state, manifest, config, contents.commit_time(folder, state))
    length = {"trainer": {"max_epochs": config["trainer"]["max_epochs"]}}
    inherited = merge(provenance.config_for_use(facts, manifest, config), length)
    if not provenance.begun_by_0_1_0(manifest):  # whose checkpoints are explained by later starts
        first_start, *others = manifest["starts"]
        earlier = [found for found in others if found["global_step"] < step]
        manifest = manifest | {"starts": [first_start, *earlier]}
    return Parent(location, inherited, ResumeState(manifest, config, state, arrays), target)


def _copy_best(
    folder: RunFolder, best: dict[str, Any] | None, target: Path
) -> dict[str, Any] | None:
    """Copy the checkpoint that scored `best`, and give `best`, or None if it is gone."""
    if best and (found := read_best(folder.path, best)):
        write_checkpoint(target / best["name"], *found[1])
        return best
    if best:
        log.warning(
            "%s no longer has the best checkpoint as of that step. The fork's next evaluation "
            "takes its place.",
            folder.path,
        )
    return None


def _copy_pictures(folder: RunFolder, state: dict[str, Any], target: Path) -> list[str]:
    """Copy the pictures of the finished epochs, and give the names of all the run's pictures."""
    matches = contents.own_pictures(folder)
    for match in matches:
        if int(match[1]) <= progress_of(state)["epochs"]:
            name = Path(PICTURES, match[0])
            (target / PICTURES).mkdir(exist_ok=True)
            shutil.copyfile(fetched(folder.path / name), target / name)
    return sorted({match[2] for match in matches})


def _copy_history(folder: RunFolder, state: dict[str, Any], target: Path) -> dict[str, Any]:
    """Copy the logs and stats.json up to `state`, and give that with its rows."""
    history.copy_logs(folder.path, state, target)
    progress = progress_of(state)
    for match in filter(None, map(COMMIT_EVENTS.fullmatch, journal.names(folder.path))):
        if (int(match[1]), int(match[2])) <= (progress["global_step"], progress["epochs"]):
            (target / match[0]).write_bytes(journal.read(folder.path, match[0]))
    state = history.with_rows(folder, state)
    if rows := state["history"]["rows"]:
        (target / STATS).write_bytes(to_json(rows))
    return state
