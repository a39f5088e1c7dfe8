"""Writes samples as a picture, an .npz or a folder."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from launcher.callbacks.pictures import sample_grid
from launcher.core.errors import InputError
from launcher.core.threads import in_parallel
from launcher.dataflows.datasets.wnids import english_names
from launcher.dataflows.formats.images import encode_png
from launcher.inference.journal import FOLDER, Journal, Records, Step, npz_of
from launcher.inference.outputs import ends_with, marked_png
from launcher.inference.trained import Trained
from launcher.models.base.capabilities import BLOCK, Draw, SampleOptions, Samples
from launcher.models.base.predictor import only_on

_MARK = b"samples from launcher"  # tells an earlier output from a data set with the same keys
_SAMPLES = "samples"  # the section of the journal


def write_samples(trained: Trained, options: SampleOptions, count: int, out: Path) -> None:
    """Write the samples 0 to `count` - 1, or go on doing so. Only a .png holds all in memory."""
    outputs, suffix = trained.outputs("--out"), "" if out.is_dir() else out.suffix.lower()
    names, writers = [f"{sample_stem(number)}.png" for number in range(0 if suffix else count)], {}
    if suffix:
        is_ours = suffix == ".npz" and ends_with(out, _MARK)
        outputs.check(out, (suffix,), is_ours=is_ours)
        if suffix == ".npz" and out.is_file() and out.stat().st_size and not is_ours:
            raise InputError(f"--out {out}: holds no samples, so it is left alone. Choose another.")
        grid = functools.partial(_write_grid, english_names(trained.model.class_names))
        writers = {out.name: grid if suffix == ".png" else npz_of(comment=_MARK)}
    elif (later := out / f"{sample_stem(count)}.png").exists():
        raise InputError(
            f"{later}: it and any later samples of an earlier command would mix with these. Delete "
            "them, or choose another --out."
        )
    draws = _draws(trained, options)

    def steps(start: int) -> Iterator[Step]:
        for end, samples in _blocks(draws, start, count):
            if suffix:
                yield Step(
                    end, records=[{k: x for k, x in samples._asdict().items() if x is not None}]
                )
            else:
                own = names[end - len(samples.images) : end]
                yield Step(end, dict(zip(own, map(encode_png, samples.images))))

    place = (out.parent, f"{FOLDER}-{out.name}") if suffix else (out, FOLDER)
    with Journal(place[0], outputs, trained.job((options, count)), place[1]) as journal:
        journal.begin(names)
        journal.run(_SAMPLES, steps(journal.done[_SAMPLES]), "sampling", count)
        journal.finish(_SAMPLES, writers)


def _draws(trained: Trained, options: SampleOptions) -> list[Draw]:
    """Return a function for each device, which draws there."""

    def on(device: str) -> Draw:
        with only_on(device):
            draw = trained.sampler().sampler(trained.pretrained.values, options)
        return only_on(device)(draw)

    return list(map(on, trained.model.devices.names))


def _blocks(draws: list[Draw], start: int, count: int) -> Iterator[tuple[int, Samples]]:
    """Yield the blocks from the sample `start` on, each with its end. The devices take turns."""
    for first in range(start, count, BLOCK * len(draws)):
        starts = range(first, count, BLOCK)
        drawn = in_parallel(lambda x: x[0](x[1] // BLOCK), zip(draws, starts), len(draws))
        for own, samples in zip(starts, drawn):
            yield min(own + BLOCK, count), samples.first(count - own)


def _write_grid(class_names: Sequence[str], records: Records, file: IO[bytes]) -> None:
    blocks = list(records())
    arrays = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    grid = sample_grid(arrays["images"], arrays.get("labels"), class_names)
    file.write(marked_png(encode_png(grid)))


def sample_stem(number: int) -> str:
    return f"{number:06d}"
