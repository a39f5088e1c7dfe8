"""Which files in a run folder the run wrote.

Nothing else there is ever deleted, replaced or packed.
"""

import re
import zipfile
from pathlib import Path

from launcher.checkpoint import migrations
from launcher.checkpoint.checkpoints import ANY_PART, PARTS, SPARE, Checkpoints
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.names import EVENTS, EXAMPLES, HISTORY, INDEX, PICTURE, PICTURES
from launcher.checkpoint.stubs import fetched
from launcher.core.console import log
from launcher.core.errors import Failure
from launcher.core.files import replacing

ZIP, DAMAGED, SUPERSEDED = "images.zip", "damaged", "superseded"
PARTIAL = re.compile(r"\.partial-[0-9a-f]{32}(\.\w+)?")

_FIXED_NAMES = re.compile(
    rf"checkpoint|(manifest|config|stats|status)\.json|log\.log|({re.escape(SPARE)}/)?model-[0-9]+{ANY_PART}"
    rf"|({DAMAGED}|{SUPERSEDED})/(?P<name>[^/]+)-\w{{8}}/(?P=name){ANY_PART}"
    r"|\.(manifest|config)\.json\.copy"
    r"|plugins/profile/[0-9_]+/[^/]+\.xplane\.pb|events\.out\.tfevents\.[^/]+\.profile-empty"
    rf"|{PARTIAL.pattern}|{EXAMPLES.pattern}"
)
_PLACES = ("*", f"{SPARE}/*", f"{DAMAGED}/*/*", f"{SUPERSEDED}/*/*", "plugins/profile/*/*")


def own_files(folder: RunFolder) -> set[str]:
    """Return the relative paths of all that the run has written."""
    root = folder.path
    listed = (
        path.relative_to(root).as_posix()
        for place in _PLACES
        for path in root.glob(place)
        if not path.is_dir()
    )
    claimed = folder.status().best
    bests = [*Checkpoints(root).best_names(), *([claimed.name] if claimed else [])]
    return {
        *filter(_is_fixed_name, listed),
        *(name + suffix for name in bests for suffix in PARTS),
        *(f"{PICTURES}/{match[0]}" for match in own_pictures(folder)),
        *([ZIP] if has_own_zip(folder) else []),
    }


def is_reserved(name: str) -> bool:
    """Return whether a run may write, or take for its own, the file at this relative path."""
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
    """Return the matches of `PICTURE` for the pictures that status.json lists."""
    names = folder.status().pictures
    matches = (
        PICTURE.fullmatch(path.name)
        for path in sorted((folder.path / PICTURES).glob("epoch-*.png"))
    )
    return [match for match in matches if match and (names is None or match[2] in names)]


def has_own_zip(folder: RunFolder) -> bool:
    """Return whether images.zip is there and holds nothing but a run's pictures."""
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
    return bool(_FIXED_NAMES.fullmatch(name) or migrations.commit_events([name])) or is_segment(
        name
    )
