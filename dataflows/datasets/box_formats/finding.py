"""Finds annotation files, the images that they name, and the split that a path says."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from launcher.core.errors import InputError, listing
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.splitting import names

_ANNOTATION_WORDS = {*names.MASK_WORDS, "annots", "anns", "xml", "xmls", "voc", "coco", "yolo"}
_MOST_FOLDERS = 64  # that `folders_near` gives


def is_plain_folder(name: str) -> bool:
    """Return whether a folder's name says only that it has images or annotations."""
    said = set(names.words(name)) - _ANNOTATION_WORDS
    return not said or names.is_generic(" ".join(said)) or name.lower() == "jpegimages"


def folders_near(root: Path) -> Iterator[Path]:
    """Yield `root`, and the folders of splits, images and annotations below it.

    It enters no class folder, so it is quick on a large set of labelled images.
    """
    waiting = collections.deque([root])
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            return
        yield (folder := waiting.popleft())
        inside = walk.subfolders(folder)
        waiting += (
            each
            for each in inside
            if len(inside) == 1
            or is_plain_folder(each.name)
            or names.split_word(each.name)
            or each.name.lower().startswith("voc")
        )


def files_near(root: Path, *endings: str) -> Iterator[Path]:
    """Yield the files in `folders_near(root)` whose lower-case names have one of these endings."""
    for folder in folders_near(root):
        for entry in walk.entries(folder):
            if entry.name.lower().endswith(endings) and not entry.is_dir():
                yield Path(entry.path)


def ends_of(file: Path, count: int) -> bytes:
    """Return a file's first and last bytes without UTF-16's zeros; none if it cannot be read."""
    try:
        with file.open("rb") as opened:
            start = opened.read(count)
            opened.seek(max(walk.size_of(file) - count, len(start)))
            return (start + opened.read(count)).replace(b"\0", b"")
    except OSError:
        return b""


def split_of(relative: str) -> str | None:
    """Return the split that the innermost folder of a relative path names, if any does."""
    return next(filter(None, map(names.split_word, reversed(relative.split("/")[:-1]))), None)


def by_folder_split(location: Location, files: Iterable[str]) -> dict[str, list[str]]:
    """Return relative paths by the split of their folders. With no such folder, all train."""
    said = {file: split_of(file) for file in files}
    if not any(said.values()):
        return {names.TRAIN: list(said)}
    splits, found = names.resolve_split_names(said), collections.defaultdict(list)
    for file in said:
        if split := splits.get(file, None if names.TRAIN in said.values() else names.TRAIN):
            found[split].append(file)
        else:
            location.ledger.leave(location.folder / file, "it is in no split's folder")
    return found


def wanted_splits(location: Location, present: Iterable[str]) -> list[str]:
    """Return the splits to read: training is left out where evaluation does not need it."""
    splits = [split for split in names.SPLITS if split in set(present)]
    return (
        splits
        if location.with_train or names.VAL not in splits
        else [split for split in splits if split != names.TRAIN]
    )


def refuse_missing(source: Path, missing: Sequence[str]) -> None:
    """Raise `InputError` if any of the images that `source` annotates or lists are missing."""
    if missing:
        raise InputError(
            f"{source}: these {len(missing):,} images are missing. Add them, or remove their "
            f"entries:{listing(missing, 8)}"
        )


class ImageFinder:
    """The images below a folder, to be found by a name that another machine may have written."""

    def __init__(self, files: Iterable[str]) -> None:
        self._by_stem = collections.defaultdict(list)
        self._splits = set()
        for file in files:
            self._by_stem[_stem(file)].append(file)
            self._splits.add(split_of(file))

    def find(self, name: str, annotation: str, source: Path) -> str | None:
        """Return the relative path of the image that is meant, or None if there is none.

        Args:
            name: The image's name or path. Its extension may be another, or an annotation's.
            annotation: The annotation's relative path, whose folders and split break ties.
            source: The file that names the image, for the error if several fit equally.
        """
        name = walk.normalize_nfc(name.replace("\\", "/"))
        found = self._by_stem.get(_stem(name), [])
        split = split_of(annotation) or split_of(name)
        if split and split in self._splits:  # Another split's image of that name is another image.
            allowed = (None, split, split_of(name))
            found = [file for file in found if split_of(file) in allowed]
        if len(found) > 1:
            found = sorted(found, key=lambda file: _likeness(file, name, annotation), reverse=True)
            if _likeness(found[0], name, annotation) == _likeness(found[1], name, annotation):
                raise InputError(
                    f"{source}: {name} may be {found[0]} or {found[1]}. Rename or move one."
                )
        return found[0] if found else None


def _stem(file: str) -> str:
    name = file.rpartition("/")[2]
    return walk.normalize_nfc(name.rpartition(".")[0] or name).casefold()


def _likeness(file: str, name: str, annotation: str) -> tuple:
    """Rank an image among others of its stem."""
    parts, near = walk.normalize_nfc(file).split("/"), annotation.split("/")
    split = names.split_word(near[-1]) if annotation.lower().endswith(".json") else None
    own, theirs = (
        {part for part in path[:-1] if not is_plain_folder(part)} for path in (parts, near)
    )
    return (
        _shared(parts[::-1], name.split("/")[::-1]),
        split_of(file) == (split or split_of(annotation)),
        -len(own ^ theirs),
        _shared(parts[:-1], near[:-1]),
        not any(map(names.names_masks, parts[:-1])),
        file.rpartition(".")[0].endswith(name.rpartition("/")[2].rpartition(".")[0]),
    )


def _shared(ours: Sequence[str], theirs: Sequence[str]) -> int:
    """Return the number of leading parts that are equal."""
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs))))
