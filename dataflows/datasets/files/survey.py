"""Says what a path holds, and which format is nearest, for data that no format reads."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from launcher.core.errors import listing
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.format import DatasetFormat

_MOST_USUAL = ("folders", "images-and-masks")
_DEPTH, _MOST_FOLDERS, _MOST_NAMED = 3, 6, 6


def survey(path: Path, formats: Sequence[DatasetFormat]) -> str:
    """Return lines for an error message: what is at `path`, and what `formats` would need."""
    lines: list[str] = []
    seen = [path.name.lower()]
    if path.is_dir():
        _describe(path, path, lines, seen)

    def closeness(entry: DatasetFormat) -> tuple[int, bool]:
        clues = {
            found[0] for name in seen if entry.clues and (found := re.search(entry.clues, name))
        }
        return len(clues), entry.name in _MOST_USUAL and not clues

    nearest = max(formats, key=closeness)
    return (
        f"\nFound:{listing(lines or [path.name], 12)}\n"
        f"The nearest format is {nearest.name}, which expects {nearest.expects}. dataset.format "
        f"names one of: {', '.join(entry.name for entry in formats)}."
    )


def _describe(folder: Path, root: Path, lines: list[str], seen: list[str]) -> None:
    entries = walk.entries(folder)
    folders = [Path(entry.path) for entry in entries if entry.is_dir()]
    by_suffix = collections.defaultdict(list)
    for entry in entries:
        if not entry.is_dir():
            by_suffix[Path(entry.name).suffix.lower()].append(entry.name)
    parts = [f"{each.name}/" for each in folders[:_MOST_NAMED]]
    parts += [f"{len(folders) - _MOST_NAMED} more folders"] * (len(folders) > _MOST_NAMED)
    for files in list(by_suffix.values())[:_MOST_NAMED]:
        parts += files if len(files) < 3 else [f"{len(files):,} files like {files[0]}"]
    seen += [entry.name.lower() for entry in entries[:1000]]
    lines.append(f"{folder.relative_to(root)}/: {', '.join(parts) or 'nothing'}")
    if len(folder.relative_to(root).parts) < _DEPTH:
        for inner in folders[: _MOST_FOLDERS if folder == root else 2]:
            _describe(inner, root, lines, seen)
