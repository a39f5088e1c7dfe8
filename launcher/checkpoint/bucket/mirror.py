"""A temporary run folder that stands for a run in a bucket.

All that reads, repairs or prunes a run then works on it as on any folder.
"""

import contextlib
import json
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.checkpoint import stubs
from launcher.checkpoint.bucket.index import Entry, Files, Source, download, in_parallel, upload
from launcher.checkpoint.journal import STAGING
from launcher.checkpoint.names import EXAMPLES, LOCK, PROGRESS
from launcher.core.bucket import Bucket
from launcher.core.console import log
from launcher.core.errors import Failure
from launcher.core.files import temporary_folder

_STUB = b"\0launcher stub\0"
# Written once, and read through `stubs.fetched` or never. These are not kept after their upload.
_BULKY = re.compile(
    r".*\.data-00000-of-00001|events\.out\.tfevents\.[0-9.]+|images/epoch-.*\.png|images\.zip"
    rf"|(damaged|superseded)/.*|{EXAMPLES.pattern}"
)
_REHASHED_BYTES = 1 << 20  # a larger file counts as unchanged while its size and time are


class Mirror:
    """The folder `path`, which `open` makes, with a stub for each file that is not yet fetched.

    Args:
        source: Has the objects.
        location: What messages call the folder.

    Attributes:
        damaged: The keys of the files that were found missing or altered. They stay stubs.
    """

    def __init__(self, source: Source, location: str) -> None:
        self._source, self._location = source, location
        self._fetched: dict[str, tuple[Entry, tuple[str, ...]]] = {}  # with the content's digests
        self._stamps: dict[str, tuple[int, int]] = {}
        self.damaged: set[str] = set()

    @contextlib.contextmanager
    def open(self, files: Files) -> Iterator[Path]:
        """Yield the folder. In the block, errors and the log name `location` in its place."""
        with temporary_folder("launcher-mirror-") as folder:
            self.path = folder / "run"
            self.path.mkdir()
            for name, entry in files.items():
                self._write_stub(name, entry)
            log.addFilter(self._rename_in_record)
            try:
                with stubs.fetching(self.path, self._fetch):
                    yield self.path
            except Failure as error:
                error.args = (self.renamed(str(error)),)
                raise
            finally:
                log.removeFilter(self._rename_in_record)

    def renamed(self, text: str) -> str:
        """Return `text` with `location` in place of the folder's path."""
        return text.replace(str(self.path), self._location)

    def fetch_all(self, wanted: Callable[[str], object]) -> None:
        """Download the files whose names are `wanted`, several at a time."""
        list(in_parallel(self._fetch, [path for name, path in self._walk() if wanted(name)]))

    def upload(self, bucket: Bucket) -> Files:
        """Upload what has changed in the folder, and return all of its files."""
        with stubs.swapping:  # another thread may be fetching for a tracker
            return self._upload(bucket)

    def _upload(self, bucket: Bucket) -> Files:
        files, contents = {}, {}
        for name, path in self._walk():
            if entry := _stub_at(path):
                files[name] = entry
            elif (stamp := _stamp(path))[0] > _REHASHED_BYTES and stamp == self._stamps.get(name):
                files[name] = self._fetched[name][0]
            else:
                contents[name], self._stamps[name] = path, stamp
        known = {name: digests for name, (_, digests) in self._fetched.items()}
        for name, entry in upload(bucket, contents, known).items():
            self._fetched[name] = entry, entry.digests
        files |= {name: self._fetched[name][0] for name in contents}
        for name in filter(is_bulky, contents):
            self._write_stub(name, files[name])
        # What is gone or is a stub again must not be mistaken for a new file of the same content.
        kept = {name for name in files if not is_bulky(name)}
        self._fetched = {name: found for name, found in self._fetched.items() if name in kept}
        self._stamps = {name: stamp for name, stamp in self._stamps.items() if name in kept}
        return files

    def _walk(self) -> list[tuple[str, Path]]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self.path) for name in names)
        named = ((path.relative_to(self.path).as_posix(), path) for path in paths)
        return [(name, path) for name, path in named if is_kept(name) and path.is_file()]

    def _fetch(self, path: Path) -> None:
        if not (entry := _stub_at(path)) or entry.key in self.damaged:
            return
        draft = self.path.with_name(uuid.uuid4().hex)
        try:
            digests = download(self._source, entry, draft)
        except OSError as error:
            raise Failure(
                f"{path} cannot be fetched into {tempfile.gettempdir()} ({error.strerror}). Free "
                "some space there, or set TMPDIR."
            ) from error
        if digests is None:
            log.debug("%s is missing or altered in the store.", path)
            self.damaged.add(entry.key)
        else:
            with stubs.swapping:
                if _stub_at(path) == entry:  # or else another thread was faster
                    draft.replace(path)
                    self._fetched[path.relative_to(self.path).as_posix()] = entry, digests
        draft.unlink(missing_ok=True)

    def _write_stub(self, name: str, entry: Entry) -> None:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may share its content with a hard link
        path.write_bytes(_STUB + json.dumps(entry).encode())

    def _rename_in_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.renamed(record.getMessage()), None
        return True


def is_bulky(name: str) -> bool:
    return bool(_BULKY.fullmatch(name))


def is_kept(name: str) -> bool:
    """Tell a file of the run from those that only a process at work in a folder needs."""
    return name not in (LOCK, PROGRESS) and not name.startswith((f"{STAGING}/", ".partial-"))


def _stub_at(path: Path) -> Entry | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(_STUB)) == _STUB:
            return Entry.of_json(json.load(file))
    return None


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
