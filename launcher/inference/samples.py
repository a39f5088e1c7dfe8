"""Writes samples as a picture, an .npz or a folder, and decodes the codes of an .npz."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath

import numpy as np

from launcher.callbacks.image_summary import square_grid
from launcher.core.arrays import Array
from launcher.core.console import Progress
from launcher.core.errors import InputError
from launcher.dataflows.formats.arrays import read_npz
from launcher.dataflows.formats.images import encode_png
from launcher.inference.outputs import Outputs
from launcher.inference.trained import Trained
from launcher.models.base.capabilities import Files, Tokenizer
from launcher.models.base.code_experiment import CodeExperiment
from launcher.models.base.context import Frozen
from launcher.models.base.image_experiment import distinct_stems
from launcher.models.base.sampling import BLOCK, Draw, SampleOptions, Samples, first_samples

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
        outputs.write(out, encode_png(square_grid(arrays["images"])))
        return
    file = io.BytesIO()
    np.savez(file, **arrays)  # type: ignore[arg-type]
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = _MARK
    outputs.write(out, file.getvalue())


def decoded_files(trained: Trained, path: Path) -> tuple[list[str], Files]:
    """Return the names of a PNG for each grid in an .npz's `codes`, and what makes those files."""
    model = trained.model
    tokenizer = (
        model.tokenizer if isinstance(model, CodeExperiment) else Frozen(model, trained.pretrained)
    )
    if not isinstance(tokenizer.model, Tokenizer):
        raise InputError(f"{path}: {type(model).__name__} has no codes to decode. Give it images.")
    arrays = read_npz(path)
    codes = _checked_codes(arrays.get("codes"), tokenizer.model, path)
    files = arrays.get("files", np.zeros(0))
    is_named = files.dtype.kind == "U" and files.shape == codes.shape[:1]
    given = (PurePath(file).stem for file in files) if is_named else map(_stem, range(len(codes)))
    names = [f"{stem}-decoded.png" for stem in distinct_stems(given)]

    def decode() -> Files:
        network = tokenizer.predictor(lambda grids: {"images": tokenizer.model.decode(grids)})
        for start in range(0, len(codes), BLOCK):
            images = network(codes[start : start + BLOCK])["images"]
            yield from zip(names[start : start + BLOCK], map(encode_png, images))

    return names, decode()


def _checked_codes(codes: Array | None, tokenizer: Tokenizer, path: Path) -> Array:
    shape, count = tuple(tokenizer.grid_shape()), tokenizer.num_codes()
    if codes is None or codes.dtype.kind not in "iu" or codes.shape[-2:] != shape or codes.ndim > 3:
        found = "none" if codes is None else f"{codes.dtype} of shape {list(codes.shape)}"
        raise InputError(
            f"{path}: should have `codes`, whole numbers of shape {['images', *shape]}, but has "
            f"{found}. Give the codes of this tokenizer."
        )
    if not codes.size or codes.min() < 0 or codes.max() >= count:
        raise InputError(f"{path}: should have codes of 0 to {count - 1}. Give this tokenizer's.")
    return codes.reshape(-1, *shape).astype(np.int32)


def _write_folder(draw: Draw, count: int, folder: Path, outputs: Outputs) -> None:
    def path_of(number: int) -> Path:
        return folder / f"{_stem(number)}.png"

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


def _stem(number: int) -> str:
    return f"{number:06d}"
