"""Writes samples as a picture, an .npz or a folder."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from launcher.callbacks.pictures import sample_grid
from launcher.core.console import Progress
from launcher.core.errors import InputError
from launcher.dataflows.datasets.wnids import english_names
from launcher.dataflows.formats.images import encode_png
from launcher.inference.outputs import Outputs
from launcher.inference.trained import Trained
from launcher.models.base.capabilities import Draw, SampleOptions, Samples, first_samples

_MARK = b"samples from launcher"  # tells an earlier output from a data set with the same keys


def write_samples(trained: Trained, options: SampleOptions, count: int, out: Path) -> None:
    """Write the samples 0 to `count` - 1. Only a folder takes the same memory for any count."""
    outputs, suffix = trained.outputs("--out"), "" if out.is_dir() else out.suffix.lower()
    draw = trained.sampler().sampler(trained.pretrained.values, options)
    if not suffix:
        _write_folder(draw, count, out, outputs)
        return
    is_ours = suffix == ".npz" and _holds_samples(out)
    outputs.check(out, (suffix,), is_ours=is_ours)
    if suffix == ".npz" and out.is_file() and out.stat().st_size and not is_ours:
        raise InputError(f"--out {out}: holds no samples, so it is left alone. Choose another.")
    columns = zip(Samples._fields, zip(*_with_progress(draw, count)))
    arrays = {name: np.concatenate(parts) for name, parts in columns if parts[0] is not None}
    if suffix == ".png":
        names = english_names(trained.model.class_names)
        outputs.write(out, encode_png(sample_grid(arrays["images"], arrays.get("labels"), names)))
        return
    file = io.BytesIO()
    np.savez(file, **arrays)  # type: ignore[arg-type]
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = _MARK
    outputs.write(out, file.getvalue())


def _write_folder(draw: Draw, count: int, folder: Path, outputs: Outputs) -> None:
    def path_of(number: int) -> Path:
        return folder / f"{sample_stem(number)}.png"

    if path_of(count).exists():
        raise InputError(
            f"{path_of(count)}: it and any later samples of an earlier command would mix with "
            "these. Delete them, or choose another --out."
        )
    for number in range(count):
        outputs.check(path_of(number), (".png",))
    images = (image for block in _with_progress(draw, count) for image in block.images)
    for number, image in enumerate(images):
        outputs.write(path_of(number), encode_png(image))


def _with_progress(draw: Draw, count: int) -> Iterator[Samples]:
    with contextlib.closing(Progress("sampling", count)) as progress:
        for block in first_samples(draw, count):
            yield block
            progress.advance(len(block.images))


def _holds_samples(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment == _MARK
    return False


def sample_stem(number: int) -> str:
    return f"{number:06d}"
