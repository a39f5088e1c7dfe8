"""The names by which any layer tells a run folder, and its own files, from a user's."""

import json
import re
from pathlib import Path
from typing import Any

MANIFEST, LOCK, PICTURES = "manifest.json", ".lock", "images"
# A run in a bucket: the list of its files, and the folder of their contents.
INDEX, OBJECTS = "launcher-index.json", "objects"
# The index of a folder that was unpacked. Copied back, it replaces the bucket's outdated one.
NO_INDEX = b'{"files": null}\n'
RANKING = "ranking.csv"  # of a sweep
PICTURE = re.compile(r"epoch-([0-9]{4,})-([\w.-]+)\.png")  # the epoch, and the picture's name
EVENTS = re.compile(r"events\.out\.tfevents\.([0-9]{12})\.([0-9]{6})")  # the step, and the epochs


def events_name(global_step: int, epochs: int) -> str:
    """Give the name of the event file of a commit, which `EVENTS` matches."""
    return f"events.out.tfevents.{global_step:012d}.{epochs:06d}"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Give the manifest of the run in `folder`, or None if it holds no run."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return manifest if isinstance(manifest, dict) and "launcher_format" in manifest else None
