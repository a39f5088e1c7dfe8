"""Which files in a run folder the run wrote.

Nothing else there is ever deleted, replaced or packed.
"""

import re
import struct
import zipfile
from pathlib import Path
from typing import Any

from launcher.checkpoint.checkpoints import ANY_PART, PARTS, SPARE, Checkpoints
from launcher.checkpoint.folder import STATUS, RunFolder, progress_of
from launcher.checkpoint.names import (
    COMMIT_EVENTS,
    EVENTS,
    HISTORY,
    INDEX,
    MANIFEST,
    PICTURE,
    PICTURES,
)
from launcher.checkpoint.provenance import FROM_0_1_0
from launcher.checkpoint.stubs import fetched
from launcher.core.console import log
from launcher.core.errors import Failure
from launcher.core.files import replacing

ZIP, DAMAGED, SUPERSEDED = "images.zip", "damaged", "superseded"
PARTIAL = re.compile(r"\.partial-[0-9a-f]{32}(\.\w+)?")

_FIRST_WALL_TIME = struct.Struct("<13xd")  # after a record's header and the field's tag
_FIXED_NAMES = re.compile(
    rf"checkpoint|(manifest|config|stats|status)\.json|log\.log|({re.escape(SPARE)}/)?model-[0-9]+{ANY_PART}"
    rf"|({DAMAGED}|{SUPERSEDED})/(?P<name>[^/]+)-\w{{8}}/(?P=name){ANY_PART}"
    r"|\.(manifest|config)\.json\.copy"
    r"|plugins/profile/[0-9_]+/[^/]+\.xplane\.pb|events\.out\.tfevents\.[^/]+\.profile-empty"
    rf"|{COMMIT_EVENTS.pattern}|{PARTIAL.pattern}"
)
_PLACES = ("*", f"{SPARE}/*", f"{DAMAGED}/*/*", f"{SUPERSEDED}/*/*", "plugins/profile/*/*")


def own_files(folder: RunFolder) -> set[str]:
    """Give the relative paths of all that the run has written."""
    root = folder.path
    listed = (
        path.relative_to(root).as_posix()
        for place in _PLACES
        for path in root.glob(place)
        if not path.is_dir()
    )
    bests = [*Checkpoints(root).best_names(), *filter(None, [(folder.best() or {}).get("name")])]
    return {
        *filter(_is_fixed_name, listed),
        *(name + suffix for name in bests for suffix in PARTS),
        *(f"{PICTURES}/{match[0]}" for match in own_pictures(folder)),
        *([ZIP] if has_own_zip(folder) else []),
    }


def is_reserved(name: str) -> bool:
    """Tell whether a run may write, or take for its own, the file at this relative path."""
    others = (
        rf"(min|max)-[^/]+{ANY_PART}|{PICTURES}/{PICTURE.pattern}|{re.escape(ZIP)}"
        r"|\.lock|\.progress\.json|\.(commit|staging)(/.*)?"
        rf"|{re.escape(INDEX)}"
    )
    return _is_fixed_name(name) or bool(re.fullmatch(others, name))


def is_segment(name: str) -> bool:
    """Tell the files that a run appends to."""
    return bool(EVENTS.fullmatch(name) or HISTORY.fullmatch(name))


def own_pictures(folder: RunFolder) -> list[re.Match[str]]:
    """Give the matches of `PICTURE` for the names that status.json lists.

    Release 0.1.0 kept no list, so every match counts in a run that it left.
    """
    names = folder.read(STATUS, {}).get("pictures")
    if names is None and FROM_0_1_0 in folder.read(MANIFEST, {}):
        names = []
    matches = (
        PICTURE.fullmatch(path.name)
        for path in sorted((folder.path / PICTURES).glob("epoch-*.png"))
    )
    return [match for match in matches if match and (names is None or match[2] in names)]


def commit_time(folder: RunFolder, state: dict[str, Any]) -> float:
    """Give the time in the event file that format 1 committed with `state`, or 0."""
    progress = progress_of(state)
    name = f"events.out.tfevents.{progress['global_step']:012d}.{progress['epochs']:06d}"
    try:
        with fetched(folder.path / name).open("rb") as file:
            return _FIRST_WALL_TIME.unpack(file.read(_FIRST_WALL_TIME.size))[0]
    except (OSError, struct.error):
        return 0.0


def has_own_zip(folder: RunFolder) -> bool:
    """Tell whether images.zip is there and holds nothing but a run's pictures."""
    try:
        with zipfile.ZipFile(fetched(folder.path / ZIP)) as archive:
            members = archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False
    return bool(members) and all(
        PICTURE.fullmatch(name.removeprefix(f"{PICTURES}/")) for name in members
    )


def zip_pictures(folder: RunFolder) -> None:
    """Pack the run's pictures into images.zip, unless the user has a file of that name."""
    names, path = [Path(PICTURES, match[0]) for match in own_pictures(folder)], folder.path / ZIP
    if not names:
        return
    if path.exists() and not has_own_zip(folder):
        log.warning(
            "%s is not the run's own, so it is left alone, and the pictures are not packed.", path
        )
        return
    try:
        with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name in names:
                archive.writestr(name.as_posix(), fetched(folder.path / name).read_bytes())
    except OSError as error:
        raise Failure(f"{path}: cannot be written ({error.strerror}).") from error


def _is_fixed_name(name: str) -> bool:
    return bool(_FIXED_NAMES.fullmatch(name)) or is_segment(name)
