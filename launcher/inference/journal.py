"""The saved progress of `predict` and `sample`, from which the same command goes on after a kill.

A command's work is sections, such as the images or one slide, and a section is steps. A step writes
its own files at once. What it adds to a file of all results goes into the journal, from which that
file is streamed at the end. So memory stays flat, and the result does not depend on any kill.
"""

import collections
import contextlib
import io
import itertools
import json
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np

from launcher.core import paths, signals
from launcher.core.arrays import Array
from launcher.core.console import Progress, log
from launcher.core.errors import InputError
from launcher.core.files import to_json
from launcher.core.objects import OBJECTS, as_requests
from launcher.dataflows.formats.arrays import read_npz
from launcher.inference.outputs import MARK, Outputs, holds, put

FOLDER = ".launcher-progress"
SAVE_SECONDS = 2.0

_JOB = "job.json"
_PARTS_AT_ONCE = 4  # that are read from a bucket

Record = Mapping[str, Any]  # arrays or bytes, by name. Bytes come back as uint8 arrays.
Records = Callable[[], Iterator[Mapping[str, Array]]]  # yields a section's, from its start
Writer = Callable[[Records, IO[bytes]], object]  # makes a file of all results


class Step(NamedTuple):
    """Some work that is done. `end` counts the section's items so far."""

    end: int
    files: Mapping[str, bytes] = {}
    records: Sequence[Record] = ()


class _Saved(NamedTuple):
    """A step as the journal holds it. An `end` of -1 stands for the files of all results."""

    section: str
    end: int
    names: list[str]
    records: list[dict[str, Array]]


class Journal:
    """A hidden folder of numbered parts. It is removed when the `with` block succeeds.

    Args:
        out: The folder of the command's files.
        outputs: Their guard.
        job: Digests of all that decides the result, by the words for it in a message.
        name: The hidden folder's name.

    Attributes:
        done: The number of items that each section has done.
        finished: The sections whose files of all results are written.
        written: The names of all files so far.
    """

    def __init__(
        self, out: Path, outputs: Outputs, job: dict[str, str], name: str = FOLDER
    ) -> None:
        self._out, self._folder, self._outputs, self._job = out, out / name, outputs, job
        self.done, self.finished = collections.Counter[str](), set[str]()
        self.written: list[str] = []
        self._parts: list[set[str]] = []  # the sections in each
        self._pending: list[_Saved] = []
        self._is_resumed, self._is_begun, self._saved_at = False, False, time.monotonic()

    def __enter__(self) -> Self:
        saved, names = self._read(_JOB), self._names()
        with contextlib.suppress(ValueError, AttributeError):
            job = json.loads(saved)
            changed = [what for what in self._job if job.get(what) != self._job[what]]
            if changed and _part_name(0) in names:
                raise self.changed(changed[0])
            self._is_resumed = not changed
        with contextlib.suppress(InputError):  # A damaged part is done again.
            while self._is_resumed and _part_name(len(self._parts)) in names and self._restore():
                pass
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if self._is_begun and (kind is None or not self._parts):
            with contextlib.suppress(*([Exception] if kind else [])):
                self._remove(first_part=0)
                self._delete([_JOB])

    def changed(self, what: str) -> InputError:
        """Return the error for a command that would mix its results with other ones."""
        return InputError(
            f"{self._out}: holds unfinished work, and {what} has changed since. Undo that, choose "
            f"another --out or, to start again, delete {self._folder}"
        )

    def begin(self, names: Iterable[str]) -> None:
        """Check that the command may write these files. Call it before the first step."""
        # A data set's files have no mark. Without receipts, only their content tells ours.
        lacks_receipts, written = self._is_resumed or paths.in_bucket(self._out), set(self.written)
        new = (x for x in names if x not in written and not (lacks_receipts and _is_of_data_set(x)))
        list(
            as_requests(
                lambda name: self._outputs.check(self._out / name, (Path(name).suffix,)), new
            )
        )
        self._remove(first_part=len(self._parts))
        self._is_begun = True
        if not self._is_resumed:
            put(self._folder / _JOB, to_json(self._job))
        elif self._parts:
            log.info("Resuming the work in %s", self._out)

    def run(self, section: str, steps: Iterable[Step], title: str, total: int | None) -> None:
        """Take the steps that follow `done[section]`."""
        with contextlib.closing(Progress(title, total, self.done[section])) as progress:
            for end, files, records in steps:
                list(as_requests(self._write, files.items()))
                progress.advance(end - self.done[section])
                self._add(section, end, list(files), records)
                signals.check()

    def finish(self, section: str, writers: Mapping[str, Writer]) -> None:
        """Write a section's files of all results, unless an earlier start has."""
        if section in self.finished:
            return
        if self._parts:
            self._save()
        for name, write in writers.items():
            with self._outputs.streaming(self._out / name, _is_of_data_set(name)) as file:
                write(lambda: self.records(section), file)
        self._add(section, -1, list(writers), ())

    def records(self, section: str) -> Iterator[Mapping[str, Array]]:
        """Yield all that a section's steps have recorded."""
        numbers = (number for number, sections in enumerate(self._parts) if section in sections)
        parts = as_requests(self._read_part, numbers, _PARTS_AT_ONCE)
        for steps in itertools.chain(parts, [self._pending]):
            for own, _, _, records in steps:
                yield from records if own == section else ()

    def _write(self, file: tuple[str, bytes]) -> None:
        (name, content), is_copy = file, _is_of_data_set(file[0])
        path = self._out / name
        # Some names are known only once the result is.
        self._outputs.check(
            path, (path.suffix,), is_ours=is_copy and holds(path, io.BytesIO(content))
        )
        self._outputs.write(path, content, is_marked=not is_copy)  # A mark would hide a copy.

    def _add(self, section: str, end: int, names: list[str], records: Sequence[Record]) -> None:
        arrays = [{key: _as_array(value) for key, value in each.items()} for each in records]
        self._pending.append(_Saved(section, end, names, arrays))
        self._count(section, end, names)
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self._save()

    def _count(self, section: str, end: int, names: list[str]) -> None:
        self.written += names
        if end < 0:
            self.finished.add(section)
        else:
            self.done[section] = end

    def _save(self) -> None:
        arrays = {
            f"{step}.{at}.{key}": array
            for step, (*_, records) in enumerate(self._pending)
            for at, record in enumerate(records)
            for key, array in record.items()
        }
        steps = [(*step, list(map(list, records))) for *step, records in self._pending]
        about = json.dumps([len(self._parts), self._job, steps]).encode()
        np.savez(file := io.BytesIO(), about=_as_array(about), **arrays)  # type: ignore[arg-type]
        put(self._folder / _part_name(len(self._parts)), file.getvalue())
        self._parts.append({section for section, *_ in self._pending})
        self._pending, self._saved_at = [], time.monotonic()

    def _read_part(self, number: int) -> list[_Saved]:
        try:
            arrays = read_npz(io.BytesIO(self._read(_part_name(number))))
            own_number, job, steps = json.loads(arrays["about"].tobytes())
            if (own_number, job) == (number, self._job):
                return [
                    _Saved(section, end, names, [_record(arrays, n, *x) for x in enumerate(keys)])
                    for n, (section, end, names, keys) in enumerate(steps)
                ]
        except (InputError, KeyError, TypeError, ValueError):
            pass
        raise InputError(f"{self._folder / _part_name(number)}: is damaged. Run the command again.")

    def _restore(self) -> bool:
        """Count the next part as done, unless one of its files has been deleted."""
        steps = self._read_part(len(self._parts))
        if not all(paths.is_file(self._out / name) for _, _, names, _ in steps for name in names):
            return False
        for section, end, names, _ in steps:
            self._count(section, end, names)
        self._parts.append({section for section, *_ in steps})
        return True

    def _remove(self, first_part: int) -> None:
        kept = {_JOB, *map(_part_name, range(first_part))}
        self._delete(sorted(self._names() - kept))

    # The folder, on a disk or in a bucket. It changes, so no listing or cache stands for it.

    def _names(self) -> set[str]:
        if paths.in_bucket(self._folder):
            bucket, key = OBJECTS.bucket_and_key(str(self._folder))
            return set(bucket.listing(key, is_deep=True)[0])
        return {x.name for x in self._folder.iterdir()} if paths.is_dir(self._folder) else set()

    def _read(self, name: str) -> bytes:
        if paths.in_bucket(path := self._folder / name):
            bucket, key = OBJECTS.bucket_and_key(str(path))
            return bucket.get(key) or b""
        return path.read_bytes() if paths.is_file(path) else b""

    def _delete(self, names: list[str]) -> None:
        if paths.in_bucket(self._folder):
            bucket, key = OBJECTS.bucket_and_key(str(self._folder))
            bucket.delete([f"{key}/{name}" for name in names])
            return
        for name in names:
            (self._folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # if it is not empty
            self._folder.rmdir()


def npz_of(prefix: str = "", comment: bytes = MARK) -> Writer:
    """Return the writer of an .npz that joins the records' arrays whose names have this prefix."""

    def write(records: Records, file: IO[bytes]) -> None:
        rows, likes = collections.Counter[str](), dict[str, Array]()
        for record in records():
            for key in (key for key in record if key.startswith(prefix)):
                rows[key] += len(record[key])
                likes[key] = np.concatenate([likes.get(key, record[key][:0]), record[key][:0]])
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = comment
            for key, like in likes.items():
                header = np.lib.format.header_data_from_array_1_0(like)
                with archive.open(f"{key.removeprefix(prefix)}.npy", "w", force_zip64=True) as npy:
                    shape = (rows[key], *like.shape[1:])
                    np.lib.format.write_array_header_1_0(npy, header | {"shape": shape})
                    for record in (record for record in records() if key in record):
                        npy.write(record[key].astype(like.dtype).tobytes())

    return write


def _record(arrays: dict[str, Array], step: int, place: int, keys: list[str]) -> dict[str, Array]:
    return {key: arrays[f"{step}.{place}.{key}"] for key in keys}


def _is_of_data_set(name: str) -> bool:
    return "/" in name


def _as_array(value: Any) -> Array:
    return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)


def _part_name(number: int) -> str:
    return f"{number:08d}.npz"
