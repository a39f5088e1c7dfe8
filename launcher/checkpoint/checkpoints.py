"""A run's checkpoints: TensorFlow's files, and committing, verifying and pruning them."""

import contextlib
import functools
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from launcher.checkpoint import journal, migrations
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.records import Best, CheckpointState, Snapshot
from launcher.checkpoint.stubs import fetched
from launcher.compat.startup import start_tensorflow
from launcher.core.arrays import Array, Weights, digest
from launcher.core.errors import Failure
from launcher.core.files import link, replacing, sync, write_file

DATA, INDEX, STATE = ".data-00000-of-00001", ".index", ".state.json"
PARTS = (DATA, INDEX, STATE)
ANY_PART = r"\.(?:index|data-00000-of-00001|state\.json)"
SPARE = ".spare"  # keeps a pruned best checkpoint that a fallback may need

_PERIODIC = re.compile(rf"model-([0-9]+){ANY_PART}")
_BEST = re.compile(rf"((?:min|max)-.+){ANY_PART}")

CHECKPOINT_PART = re.compile(r"\.(index|meta|state\.json|data-[0-9]{5}-of-[0-9]{5})$")


def read_stored(prefix: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return a checkpoint's verified variables and its state as stored, or raise `Damaged`.

    This changes nothing, and also works on a run that is live or was killed in a save.
    """
    pending = prefix.parent / journal.COMMIT / prefix.name
    if checkpoint_file(pending, STATE).exists():
        with contextlib.suppress(Damaged):
            return _verified(pending)
    return _verified(prefix)


def add_checkpoint(change: journal.Transaction, snapshot: Snapshot, kept: list[int]) -> Path:
    """Write a checkpoint into `change`, and return its prefix there.

    `kept` are the steps of the run's checkpoints.
    """
    prefix = change.staging / f"model-{snapshot.state.step}"
    write_checkpoint(prefix, snapshot)
    change.write(journal.POINTER, pointer(kept))
    return prefix


def write_checkpoint(prefix: Path, snapshot: Snapshot) -> None:
    write_bundle(prefix, snapshot.arrays)
    state = snapshot.state.stored()
    checkpoint_file(prefix, STATE).write_text(
        json.dumps({"checksum": _checksum(prefix, state), "state": state})
    )


def copy_checkpoint(source: Path, target: Path) -> None:
    for suffix in PARTS:
        shutil.copyfile(checkpoint_file(source, suffix), checkpoint_file(target, suffix))


def pointer(steps: list[int]) -> bytes:
    """Return TensorFlow's `checkpoint` file, with relative paths so that the folder can move."""
    lines = [f'model_checkpoint_path: "model-{max(steps)}"']
    lines += [f'all_model_checkpoint_paths: "model-{step}"' for step in sorted(steps)]
    return "".join(f"{line}\n" for line in lines).encode()


class Checkpoints:
    """The checkpoints in one run folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, name: str) -> Snapshot:
        """Return the verified checkpoint with this prefix, such as model-10, or raise `Damaged`."""
        arrays, stored = read_stored(self.folder / name)
        manifest, read = RunFolder(self.folder).manifest(), partial(journal.read, self.folder)
        return Snapshot(arrays, migrations.upgrade_state(stored, arrays, manifest, read))

    def newest(self) -> Snapshot | None:
        """Return the newest checkpoint that can be read."""
        return self._first_good(self.steps())

    def oldest_from(self, first_step: int) -> Snapshot | None:
        """Return the oldest checkpoint of `first_step` or later that can be read."""
        return self._first_good(step for step in reversed(self.steps()) if step >= first_step)

    def that_scored(self, best: Best) -> tuple[str, Snapshot] | None:
        """Return the name and the content of a good copy of the checkpoint that scored `best`."""
        original = f"model-{best.global_step}"
        for name in (best.name, original, f"{SPARE}/{original}"):
            with contextlib.suppress(Damaged):
                found = self.read(name)
                if found.state.best == best and found.state.step == best.global_step:
                    return name, found
        return None

    def steps(self) -> list[int]:
        """Return the steps, newest first, also those of which only a part or the name is left."""
        named = {
            int(match[1])
            for name in journal.names(self.folder)
            if (match := _PERIODIC.fullmatch(name))
        }
        with contextlib.suppress(OSError):
            listed = journal.read(self.folder, journal.POINTER)
            named |= set(map(int, re.findall(rb'^model_checkpoint_path: "model-([0-9]+)"', listed)))
        return sorted(named, reverse=True)

    def whole_steps(self) -> list[int]:
        """Return the steps, newest first, of the checkpoints that have all their files."""
        return [
            step
            for step in self.steps()
            if all((self.folder / f"model-{step}{end}").exists() for end in PARTS)
        ]

    def best_names(self) -> list[str]:
        """Return the names of the best copies that the run made, and not a user's copies."""
        found = {
            match[1] for name in journal.names(self.folder) if (match := _BEST.fullmatch(name))
        }
        bests = {name: self._unverified_state(name).best for name in found}
        return sorted(name for name, best in bests.items() if best and best.name == name)

    def commit(
        self, snapshot: Snapshot, files: dict[str, bytes], best_name: str | None, keep: int
    ) -> None:
        """Add a checkpoint, its copy as the best one and `files`, all or none.

        Then drop all but the `keep` newest.
        """
        step = snapshot.state.step
        try:
            with journal.transaction(self.folder) as change:
                prefix = add_checkpoint(
                    change, snapshot, sorted({step, *self.whole_steps()})[-keep:]
                )
                if best_name:
                    copy_checkpoint(prefix, change.staging / best_name)
                for name, content in files.items():
                    change.write(name, content)
            self.prune(keep)
        except OSError as error:
            raise Failure(
                f"Step {step} could not be saved in {self.folder}: {error.strerror or error}. "
                "Earlier checkpoints are whole. Make room, and start the same command again."
            ) from error

    def prune(self, keep: int) -> None:
        """Drop all but the `keep` newest checkpoints.

        Those that a rollback would need stay, as do those of trainer.keep_every_epochs.
        """
        whole = self.whole_steps()
        old = [step for step in self.steps() if whole and step < whole[:keep][-1]]
        if not old:
            return
        kept = [self._unverified_state(f"model-{step}") for step in reversed(whole[:keep])]
        starts = [at for state in kept if (at := state.decisions.epoch_start) is not None]
        firsts = {min((step for step in whole if step >= start), default=0) for start in starts}
        old = [step for step in old if step not in firsts and not self._is_kept_for_good(step)]
        needed = next((state.best.global_step for state in kept if state.best), None)
        if needed in old and needed in whole:
            for suffix in PARTS:
                link(
                    self.folder / f"model-{needed}{suffix}",
                    self.folder / SPARE / f"model-{needed}{suffix}",
                )
            sync(self.folder / SPARE)
        for path in (self.folder / SPARE).glob("model-*"):
            if not path.name.startswith(f"model-{needed}."):
                path.unlink()
        for step in old:
            for suffix in reversed(PARTS):
                (self.folder / f"model-{step}{suffix}").unlink(missing_ok=True)

    def keep_one(self) -> None:
        """Prune to the newest checkpoint and the best, which share their data if they are equal."""
        self.prune(1)
        shutil.rmtree(self.folder / SPARE, ignore_errors=True)
        steps = self.whole_steps()
        write_file(self.folder / journal.POINTER, pointer(steps))
        newest = f"model-{steps[0]}"
        for best in self.best_names():
            if journal.read(self.folder, best + INDEX) == journal.read(self.folder, newest + INDEX):
                with replacing(self.folder / (best + DATA)) as draft:
                    link(self.folder / (newest + DATA), draft)

    def _is_kept_for_good(self, step: int) -> bool:
        """Go by the config that saved it, so that a start without the key deletes nothing."""
        state = self._unverified_state(f"model-{step}")
        every = state.made_under.config.get("trainer", {}).get("keep_every_epochs")
        epochs, step_in_epoch = state.cursor.epochs, state.cursor.step_in_epoch
        return bool(every and epochs) and not (epochs % every or step_in_epoch)

    def _first_good(self, steps: Iterable[int]) -> Snapshot | None:
        for step in steps:
            with contextlib.suppress(Damaged):
                return self.read(f"model-{step}")
        return None

    def _unverified_state(self, name: str) -> CheckpointState:
        try:
            record = json.loads(journal.read(self.folder, name + STATE))
            return CheckpointState.model_validate(record["state"])
        except (OSError, ValueError, KeyError, TypeError):
            return CheckpointState()


def _checksum(prefix: Path, state: dict[str, Any]) -> str:
    """Tie the state to the index, which holds the checksum of every variable."""
    return digest(
        json.dumps(state),
        checkpoint_file(prefix, INDEX).read_bytes(),
        str(checkpoint_file(prefix, DATA).stat().st_size),
    )


def _verified(prefix: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    for suffix in PARTS:
        fetched(checkpoint_file(prefix, suffix))
    try:
        record = json.loads(checkpoint_file(prefix, STATE).read_bytes())
        if record["checksum"] != _checksum(prefix, record["state"]):
            raise Damaged("its checksum is wrong")
    except FileNotFoundError as error:
        raise Damaged(f"{Path(error.filename).name} is missing") from error
    except OSError as error:  # no fault of the checkpoint's: it must not be set aside for this
        raise Failure(f"{prefix}: cannot be read ({error.strerror}).") from error
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{prefix.name}{STATE} cannot be read") from error
    return read_bundle(prefix), record["state"]


class Damaged(Exception):
    """A checkpoint is missing, or is not what was written."""


def write_bundle(prefix: Path, arrays: Weights) -> None:
    """Write `arrays` as a TensorFlow checkpoint. Raises OSError if it cannot be written whole."""
    start_tensorflow()
    import tensorflow as tf

    names = sorted(arrays)
    save = _saver(tuple((name, arrays[name].dtype.str) for name in names))
    try:
        save(bytes(prefix), *(arrays[name] for name in names))
    except tf.errors.OpError as error:
        reason = re.search(r"; ([A-Z][^;\n]*)", error.message)
        raise OSError(reason[1] if reason else error.message) from error


def read_bundle(prefix: Path) -> dict[str, Array]:
    """Return every numeric variable of a checkpoint. Raises `Damaged` if a checksum is wrong."""
    start_tensorflow()
    import tensorflow as tf

    try:
        with _without_glob_characters(prefix) as safe:
            reader = tf.compat.v1.train.NewCheckpointReader(str(safe))
            names = [
                name
                for name, dtype in reader.get_variable_to_dtype_map().items()
                if dtype != tf.string
            ]
            return {name: np.asarray(reader.get_tensor(name)) for name in sorted(names)}
    except (tf.errors.OpError, OSError, ValueError, RuntimeError, IndexError) as error:
        raise Damaged(str(error).splitlines()[0][:200]) from error


def checkpoint_file(prefix: Path, suffix: str) -> Path:
    """Return the path of one of the files of the checkpoint at `prefix`."""
    return prefix.with_name(prefix.name + suffix)


@functools.lru_cache(maxsize=1)
def _saver(variables: tuple[tuple[str, str], ...]) -> Any:
    import tensorflow as tf

    tfv1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        prefix = tfv1.placeholder(tf.string, [])
        values = [tfv1.placeholder(np.dtype(dtype)) for _, dtype in variables]
        names = [name for name, _ in variables]
        save = tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
        )
    # -1 runs it in the calling thread, where it cannot hold up the training step's ops.
    config = tfv1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
    return tfv1.Session(graph=graph, config=config).make_callable(save, [prefix, *values])


@contextlib.contextmanager
def _without_glob_characters(prefix: Path) -> Iterator[Path]:
    """Yield a plain path to the checkpoint, since TensorFlow's reader takes paths for patterns."""
    if re.fullmatch(r"[\w ./+=,-]+", str(prefix), re.ASCII):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in prefix.parent.iterdir():
            if file.name.startswith((prefix.name + INDEX, prefix.name + ".data-")):
                Path(folder, "bundle" + file.name.removeprefix(prefix.name)).symlink_to(
                    file.absolute()
                )
        yield Path(folder, "bundle")
