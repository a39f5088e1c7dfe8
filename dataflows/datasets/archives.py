"""Unpacks a downloaded .zip or compressed tar into the cache, once."""

import contextlib
import functools
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import filelock

from launcher.core import limits
from launcher.core.arrays import digest
from launcher.core.console import log
from launcher.core.environment import cache_folder
from launcher.core.errors import Failure, InputError
from launcher.core.files import NO_ROOM
from launcher.dataflows.datasets import ledger, walk

_SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_DAMAGE = (OSError, EOFError, KeyError, RuntimeError, ValueError, zlib.error, lzma.LZMAError)


class _Member(NamedTuple):
    name: str
    open: Callable[[], IO[bytes] | None]


def unpacked(path: Path, also_plain_tar: bool = False) -> Path:
    """Return the folder with an archive's files, or `path` itself if it is no archive.

    A folder that holds one archive and no other data counts as that archive.
    """
    suffixes = (*_SUFFIXES, *[".tar"] * also_plain_tar)
    archive = path
    if path.is_dir() and len(walk.entries(path)) == len(walk.other_files(path)):
        files = list(ledger.data_files(path))
        archive = files[0] if len(files) == 1 else path
    if not (archive.is_file() and archive.name.lower().endswith(suffixes)):
        return path
    status = archive.stat()
    name = digest(f"{archive.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    folder = cache_folder() / "unpacked" / name
    try:
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{folder}.lock"):
                if not folder.is_dir():  # or else another run was faster
                    _unpack(archive, folder)
    except OSError as error:
        raise Failure(
            f"{archive}: cannot be unpacked into {folder.parent} ({error.strerror}). Free some "
            "space, or set LAUNCHER_CACHE to another folder."
        ) from error
    return folder


def _unpack(archive: Path, folder: Path) -> None:
    """Write the regular files of an archive, and give their folder its name when all are there."""
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    log.info("Unpacking %s into %s", archive, folder)
    try:
        with contextlib.closing(_members(archive, shutil.disk_usage(draft).free)) as members:
            for member in members:
                inside = PurePosixPath(member.name.replace("\\", "/").lstrip("/"))
                if ".." in inside.parts:
                    raise InputError(
                        f"{archive}: its file {member.name} lies outside it. Pack it again."
                    )
                (draft / inside).parent.mkdir(parents=True, exist_ok=True)
                if source := member.open():
                    with source, (draft / inside).open("wb") as target:
                        shutil.copyfileobj(source, target)
        draft.rename(folder)
    except (*_DAMAGE, zipfile.BadZipFile, tarfile.TarError) as error:
        if getattr(error, "errno", None) in NO_ROOM:
            raise
        raise InputError(
            f"{archive}: cannot be unpacked ({error}). Download it again, or unpack it yourself."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _members(archive: Path, room: int) -> Generator[_Member, None, None]:
    """Yield each regular file, after checking the sizes that are known by then."""

    def check(count: int, size: int) -> None:
        if count > limits.ARCHIVE_FILES or size > min(limits.ARCHIVE_BYTES, room):
            raise InputError(
                f"{archive}: unpacks to more than the limit of {limits.ARCHIVE_FILES:,} files or "
                f"{limits.ARCHIVE_BYTES:,} bytes, or than the {room:,} that are free. Unpack it "
                "yourself, and give its folder."
            )

    if archive.suffix.lower() == ".zip":
        with archive.open("rb") as file, zipfile.ZipFile(file, metadata_encoding="utf-8") as zipped:
            files = [each for each in zipped.infolist() if not each.is_dir()]
            check(len(files), sum(each.file_size for each in files))
            for each in files:
                yield _Member(each.filename, functools.partial(zipped.open, each))
        return
    with archive.open("rb") as file, tarfile.open(fileobj=file, mode="r:*") as tarred:
        size = 0
        for count, entry in enumerate(tarred, 1):
            # A hard link is a second name of an earlier file, and becomes a copy.
            size += (tarred.getmember(entry.linkname) if entry.islnk() else entry).size
            check(count, size)
            if entry.isfile() or entry.islnk():
                yield _Member(entry.name, functools.partial(tarred.extractfile, entry))
