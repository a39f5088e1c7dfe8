"""Reading a run or weights from a bucket, or from a local copy of one. No bucket is written to."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from launcher.checkpoint import contents
from launcher.checkpoint.bucket.index import (
    Entry,
    Files,
    FolderSource,
    Index,
    Source,
    download,
    is_own_key,
    keys_of,
    stays_inside,
)
from launcher.checkpoint.bucket.lease import read_index
from launcher.checkpoint.bucket.mirror import Mirror, is_kept
from launcher.checkpoint.checkpoints import CHECKPOINT_PART
from launcher.checkpoint.folder import COPIED, STATS, STATUS, RunFolder
from launcher.checkpoint.journal import COMMIT, REMOVALS
from launcher.checkpoint.names import (
    HUB_FILES,
    INDEX,
    MANIFEST,
    NO_INDEX,
    OBJECTS,
    WEIGHTS_FILES,
    copy_of,
)
from launcher.core.bucket import Bucket
from launcher.core.console import log
from launcher.core.environment import BucketUrl, Place
from launcher.core.errors import Failure, InputError

Result = TypeVar("Result")

_TRIES = 5
_DEPTH_IN_A_RUN = 3  # of a checkpoint that was set aside


class Opened(NamedTuple):
    """What `read` gives its function.

    Attributes:
        path: The local path that stands for the place.
        renamed: Puts the place's own name for that path into a text.
    """

    path: Path
    renamed: Callable[[str], str] = str


def read(place: Place, function: Callable[[Opened], Result]) -> Result:
    """Call `function` with a local path for `place`: a run, a path inside one, or other weights.

    A place in a bucket, or in a folder that was copied from one, is mirrored for the call. If a
    live run has meanwhile dropped a file that was needed, the call is repeated.
    """
    for _ in range(_TRIES):
        if not (found := _find(place)):
            assert isinstance(place, Path)
            return function(Opened(place))
        mirror = Mirror(found.source, found.location)
        try:
            with mirror.open(found.files) as folder:
                mirror.fetch_all(found.needs)
                result = function(Opened(folder / found.inside, mirror.renamed))
        except Failure:
            if not _has_moved_on(place, mirror):
                raise
        else:
            if not _has_moved_on(place, mirror):
                return result
    raise Failure(f"{place}: changes faster than it can be read. Try again.")


def is_run(place: Place) -> bool:
    """Return whether any start has begun at `place`."""
    if isinstance(place, Path):
        return RunFolder(place).is_run()
    bucket = Bucket(place)
    return bool(run_files(bucket, read_index(bucket).index))


def run_files(bucket: Bucket, index: Index) -> Files:
    """Return the files of the run in `bucket`, which has `index`. Empty if it holds no run."""
    if index.files is not None:
        return index.files
    for key in (MANIFEST, f"{COMMIT}/{MANIFEST}", copy_of(MANIFEST)):
        if _is_a_manifest(bucket.get(key)):
            return _as_files({k: size for k, size in bucket.sizes().items() if k != INDEX})
    return {}


def packed_files(folder: Path) -> Files:
    """Return the files of the run in a folder that was copied from a bucket."""
    return Index.parse((folder / INDEX).read_bytes(), str(folder / INDEX)).files or {}


def is_record(name: str) -> bool:
    """Tell the small files that say what a run is, and how it is doing."""
    return name.removeprefix(f"{COMMIT}/") in (
        *COPIED,
        *map(copy_of, COPIED),
        STATUS,
        STATS,
        REMOVALS,
    )


class _Found(NamedTuple):
    source: Source
    location: str
    files: Files
    inside: str  # the place's path below `location`

    def needs(self, name: str) -> bool:
        return is_record(name) or name.startswith(_stem(self.inside))


def _find(place: Place) -> _Found | None:
    """Find the run that holds `place`, or else the objects that it names. None for a plain path."""
    if isinstance(place, Path):
        for folder in (place, *place.parents[:_DEPTH_IN_A_RUN]):
            if RunFolder(folder).is_packed() and (folder == place or not place.exists()):
                inside = place.relative_to(folder).as_posix()
                return _Found(FolderSource(folder), str(folder), packed_files(folder), inside)
        return None
    parts = place.split("/")
    for count in range(len(parts), max(len(parts) - _DEPTH_IN_A_RUN, 3) - 1, -1):
        bucket = Bucket(BucketUrl("/".join(parts[:count])))
        inside = "/".join(parts[count:]) or "."
        try:
            files = run_files(bucket, read_index(bucket).index)
        except InputError:
            if count == len(parts):
                raise
            break  # the user's rights may end at their own prefix
        if inside == "." and files:
            return _Found(bucket, bucket.url, files, inside)
        if any(name.startswith(_stem(inside)) for name in files):
            return _Found(bucket, bucket.url, files, inside)
    bucket = Bucket(place)
    sizes = bucket.top_level()[0]
    if (name := next(filter(sizes.get, WEIGHTS_FILES), None)) or len(parts) == 3:
        return _Found(bucket, place, _as_files(sizes), name or WEIGHTS_FILES[0])
    bucket = Bucket(BucketUrl("/".join(parts[:-1])))
    sizes = bucket.top_level()[0]
    own = {k: size for k, size in sizes.items() if k.startswith(_stem(parts[-1])) or k in HUB_FILES}
    return _Found(bucket, bucket.url, _as_files(own), parts[-1])


def _stem(inside: str) -> tuple[str, ...]:
    """Return the starts of the names of the files that a file's or a checkpoint's name may need."""
    if inside == ".":
        return ()
    if inside.lower().endswith((".npz", ".safetensors")):
        return (inside,)
    return (CHECKPOINT_PART.sub("", inside) + ".",)


def _has_moved_on(place: Place, mirror: Mirror) -> bool:
    if not mirror.damaged or not (found := _find(place)):
        return False
    return not mirror.damaged <= {entry.key for entry in found.files.values()}


def _as_files(sizes: dict[str, int]) -> Files:
    return {
        key: Entry(key, size) for key, size in sizes.items() if stays_inside(key) and is_kept(key)
    }


def _is_a_manifest(content: bytes | None) -> bool:
    try:
        return "launcher_format" in json.loads(content or b"")
    except (ValueError, TypeError, RecursionError):
        return False


def unpack(folder: RunFolder) -> None:
    """Give each file its own name, and remove the objects, in one commit. It needs the lock."""
    root = folder.path
    files, damaged = dict(packed_files(root)), {}
    own_step = folder.status().global_step or 0
    copied_step = read(root, lambda opened: RunFolder(opened.path).status()).global_step
    if copied_step is not None and own_step > copied_step:
        raise InputError(
            f"{root}: holds a run at step {own_step}, and a bucket's copy of step "
            f"{copied_step}. Delete {INDEX} there to keep the former, or copy the bucket "
            "into an empty folder."
        )
    with folder.changing() as change:
        for name, entry in files.items():
            change.write(name, b"")
            if download(FolderSource(root), entry, change.staging / name) is None:
                log.warning("%s is damaged: check that all of %s was copied.", name, root / OBJECTS)
                damaged[name] = entry
        objects = (f"{OBJECTS}/{path.name}" for path in (root / OBJECTS).glob("*"))
        change.remove(set(filter(is_own_key, objects)) - keys_of(damaged))
        change.remove(contents.own_files(folder))  # of an earlier copy into this folder
        change.write(INDEX, NO_INDEX)
