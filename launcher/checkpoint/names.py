"""The names by which any layer tells a run folder, and its own files, from a user's."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

MANIFEST, LOCK, PICTURES = "manifest.json", ".lock", "images"
PROGRESS = ".progress.json"  # of a live run, between its checkpoints
# A run in a bucket: the list of its files, and the folder of their contents.
INDEX, OBJECTS = "launcher-index.json", "objects"
# The index of a folder that was unpacked. Copied back, it replaces the bucket's outdated one.
NO_INDEX = b'{"files": null}\n'
STEP_CURVE = "step/"  # begins the name of a step curve, to tell it from the epochs' curve
WEIGHTS_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors")  # diffusers' is last
HUB_FILES = ("config.json", "preprocessor_config.json")  # beside a .safetensors
RANKING, RECORD, WINNER = SWEEP_FILES = "ranking.csv", "decisions.json", "winner.json"
PICTURE = re.compile(r"epoch-([0-9]{4,})-([\w.-]+)\.png")  # the epoch, and the picture's name
EXAMPLES = re.compile(r"examples-[0-9a-f]{16}\.npz")  # a list of the run's examples
# The segments of the two logs that only grow.
HISTORY = re.compile(r"launcher-history-(?P<number>[0-9]{4,})\.jsonl")
EVENTS = re.compile(r"events\.out\.tfevents\.(?P<stamp>[0-9]{10})\.launcher-(?P<number>[0-9]{4,})")


def picture_path(epoch: int, name: str) -> str:
    """Return the relative path of a picture, whose last part `PICTURE` matches."""
    return f"{PICTURES}/epoch-{epoch:04d}-{name}.png"


def examples_file(digest: str) -> str:
    """Return the name of the list of examples that has this digest."""
    return f"examples-{digest}.npz"


def copy_of(name: str) -> str:
    """Return the name of the second copy of a file that no checkpoint could bring back."""
    return f".{name}.copy"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the manifest of the run in `folder`, or None if it holds no run."""
    for name in (MANIFEST, copy_of(MANIFEST)):
        with contextlib.suppress(OSError, ValueError, RecursionError):
            manifest = json.loads((folder / name).read_bytes())
            if isinstance(manifest, dict) and "launcher_format" in manifest:
                return manifest
    return None
