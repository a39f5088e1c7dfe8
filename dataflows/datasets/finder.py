"""Finds the image that a table or an annotation names, perhaps by another machine's path."""

import collections
import functools
import itertools
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from launcher.core import paths
from launcher.core.errors import InputError
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.split_names import TEST, VAL

_ANNOTATION_WORDS = {
    *split_names.MASK_WORDS,
    "annots",
    "anns",
    "xml",
    "xmls",
    "voc",
    "coco",
    "yolo",
}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before a file's name


class Finder:
    """Matches written paths to files: exactly, or else by the longest end that they share.

    Ends are compared in any case, with or without the extension or a number's leading zeros. So
    the paths of another machine work, as long as they lead to one file, and that is in no folder of
    another name.

    Args:
        list_files: Gives the relative paths of all images. It is called at most once.
        root: The folder that they are below, if a path may be tried on the disk.
    """

    def __init__(self, list_files: Callable[[], Iterable[str]], root: Path | None = None) -> None:
        self._list_files, self._root = list_files, root
        self._by_ending: dict[int, dict[str, list[str]]] = {}

    @classmethod
    def below(cls, root: Path) -> "Finder":
        """Return a finder of the images below a folder."""
        return cls(lambda: (name for name, _ in walk.images_below(root)), root)

    def find(self, written: str, folder: str = "", split: str | None = None) -> str | None:
        """Return the one file that a cell names, or None.

        Args:
            written: The cell.
            folder: The table's folder. A file there is preferred.
            split: The row's split. A file in that split's folder is preferred.
        """
        path = written.replace("\\", "/")
        for tried in dict.fromkeys((written, path)) if self._root else ():
            for joined in dict.fromkeys((posixpath.join(folder, tried), tried)):
                if paths.is_file(posixpath.join(self._root or "", joined)):
                    return posixpath.normpath(joined)
        head, _, name = urllib.parse.unquote(path.replace("?d=", "/")).rpartition("/")
        for tried in dict.fromkeys((path, f"{head}/{name}", *_before_upload(head, name))):
            if found := self.ending_like(tried):
                if "/" not in path and (own := self._split_with_a_folder(folder, split)):
                    found = [file for file in found if split_of(file) in (None, own)]
                return self._only(found, folder, split)
        return None

    def find_annotated(self, name: str, annotation: str, source: Path) -> str | None:
        """Return the image that an annotation names, or None if there is none.

        Args:
            name: The image's name or path. Its extension may be another. It may also be the
                annotation's own path, which names the image of its stem.
            annotation: The annotation's relative path, whose folders and split break ties.
            source: The file that names the image, for the error if several fit equally.
        """
        name = walk.normalize_nfc(name.replace("\\", "/"))
        for folder in (split_names.folder_of(annotation), "") if "/" in name else ():
            if (written := posixpath.normpath(posixpath.join(folder, name))) in self._known:
                return written
        stem = _stem(name)
        found = [file for file in self._endings(1).get(stem, []) if _stem(file) == stem]
        found = found or self._by_number(name)
        if name != annotation or _parent(name) in self._folder_names:
            found = [file for file in found if not _crosses(name, file)]
        split = split_of(annotation) or split_of(name)
        if split and split in self._named_splits:  # Another split's image is another image.
            found = [file for file in found if split_of(file) in (None, split, split_of(name))]
        if len(found) > 1:
            found = sorted(found, key=lambda file: _likeness(file, name, annotation), reverse=True)
            if _likeness(found[0], name, annotation) == _likeness(found[1], name, annotation):
                raise InputError(
                    f"{source}: {name} may be {found[0]} or {found[1]}. Rename or move one."
                )
        return found[0] if found else None

    def ending_like(self, path: str) -> list[str]:
        """Return the files that share the longest end with a path."""
        parts = [part for part in _folded(path).split("/") if part not in ("", ".", "..")]
        for count in range(min(len(parts), self._depth), 0, -1):
            found = self._endings(count).get("/".join(parts[-count:]), [])
            if found and count < len(parts) and parts[-count - 1] in self._folder_names:
                # The path goes on with a folder that is here, and these files are not in it.
                return [file for file in found if file.count("/") < count]
            if found:
                return [file for file in found if not _crosses(path, file)]
        return [file for file in self._by_number(path) if not _crosses(path, file)]

    def _by_number(self, path: str) -> list[str]:
        """Return the files that are called 007 or the like, for a name such as 7."""
        return self._numbered.get(stem.lstrip("0"), []) if (stem := _stem(path)).isdecimal() else []

    @functools.cached_property
    def _numbered(self) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for file in self._files:
            if (stem := _stem(file)).isdecimal():
                found[stem.lstrip("0")].append(file)
        return found

    @functools.cached_property
    def _known(self) -> set[str]:
        return set(self._files)

    def _split_with_a_folder(self, folder: str, split: str | None) -> str | None:
        """Return the split whose folder must hold a row's image. A test/ may be another set."""
        own = split_of(f"{folder}/") or (split if split == VAL else None)
        return own if own in self._named_splits and split in (None, own) else None

    def _only(self, found: list[str], folder: str, split: str | None) -> str | None:
        if len(found) > 1 and folder:
            found = [file for file in found if file.startswith(f"{folder}/")] or found
        if (
            len(found) > 1 and not split
        ):  # labels.csv beside train/0.jpg and an unlabelled test/0.jpg
            found = [
                file for file in found if self._splits.get(split_names.folder_of(file)) != TEST
            ]
        elif len(found) > 1:
            found = [
                file for file in found if self._splits.get(split_names.folder_of(file)) == split
            ]
        return found[0] if len(found) == 1 else None

    def _endings(self, count: int) -> dict[str, list[str]]:
        if count not in self._by_ending:
            endings = self._by_ending[count] = collections.defaultdict[str, list[str]](list)
            for file in self._files:
                parts = _folded(file).split("/")
                ending = "/".join(parts[-count:])
                for key in {ending, posixpath.splitext(ending)[0]} if len(parts) >= count else ():
                    endings[key].append(file)
        return self._by_ending[count]

    @functools.cached_property
    def _files(self) -> list[str]:
        return list(self._list_files())

    @functools.cached_property
    def _folders(self) -> set[str]:
        return set(map(split_names.folder_of, self._files))

    @functools.cached_property
    def _depth(self) -> int:
        return max((folder.count("/") + 2 for folder in self._folders), default=0)

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        return {name for folder in self._folders for name in _folded(folder).split("/")}

    @functools.cached_property
    def _named_splits(self) -> set[str | None]:
        return {split_of(f"{folder}/") for folder in self._folders}

    @functools.cached_property
    def _splits(self) -> dict[str, str | None]:
        return {
            folder: place.split for folder, place in split_names.folder_roles(self._folders).items()
        }


def _folded(name: str) -> str:
    return walk.normalize_nfc(name).casefold()


def _before_upload(folder: str, name: str) -> list[str]:
    """Return the name that a file had before it went to a server, whose folders say nothing."""
    bare = _UPLOAD_PREFIX.sub("", name)
    return [name, bare] if bare != name or "://" in folder or "/upload/" in folder else []


def _parent(path: str) -> str:
    return _folded(posixpath.basename(posixpath.dirname(path)))


def _crosses(written: str, file: str) -> bool:
    """Return whether a file is in another folder than a written path, as b/1.png is for a/1.png.

    A folder such as images/ says nothing, and a split's folder only which split it is.
    """
    theirs, ours = _parent(written), _parent(file)
    if theirs == ours or ours in _folded(written).split("/"):
        return False
    splits = [split_names.split_word(folder) for folder in (theirs, ours)]
    if any(splits):
        return all(splits) and splits[0] != splits[1]
    return not (is_plain_folder(theirs) or is_plain_folder(ours))


def is_plain_folder(name: str) -> bool:
    """Return whether a folder's name says only that it has images or annotations."""
    said = set(split_names.words(name)) - _ANNOTATION_WORDS
    return not said or split_names.is_generic(" ".join(said)) or name.lower() == "jpegimages"


def split_of(relative: str) -> str | None:
    """Return the split that the innermost folder of a relative path names, if any does."""
    return next(filter(None, map(split_names.split_word, reversed(relative.split("/")[:-1]))), None)


def _likeness(file: str, name: str, annotation: str) -> tuple:
    """Rank an image among others of its stem."""
    parts, near = walk.normalize_nfc(file).split("/"), annotation.split("/")
    split = split_names.split_word(near[-1]) if annotation.lower().endswith(".json") else None
    own, theirs = (
        {part for part in path[:-1] if not is_plain_folder(part)} for path in (parts, near)
    )
    return (
        _shared(parts[::-1], name.split("/")[::-1]),
        split_of(file) == (split or split_of(annotation)),
        -len(own ^ theirs),
        _shared(parts[:-1], near[:-1]),
        not any(map(split_names.names_masks, parts[:-1])),
        file.rpartition(".")[0].endswith(name.rpartition("/")[2].rpartition(".")[0]),
    )


def _shared(ours: Sequence[str], theirs: Sequence[str]) -> int:
    """Return the number of leading parts that are equal."""
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs))))


def _stem(file: str) -> str:
    name = file.rpartition("/")[2]
    return _folded(name.rpartition(".")[0] or name)
