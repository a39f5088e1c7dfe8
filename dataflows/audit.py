"""Decodes a whole data set to measure it, and to find damaged, duplicated and leaked images."""

import collections
import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from launcher.core.arrays import Array, digest
from launcher.core.console import Progress
from launcher.core.errors import InputError
from launcher.core.threads import in_parallel
from launcher.dataflows.datasets.probe import probed_decoding, with_decoding
from launcher.dataflows.datasets.sources.box_sources import BoxSource, faults_of
from launcher.dataflows.datasets.sources.conversions import objects_behind
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import CROWD, DIFFICULT
from launcher.dataflows.fetching import fetched_ahead
from launcher.dataflows.formats.samples import Decoding
from launcher.dataflows.keypoints import HIDDEN
from launcher.dataflows.masks import MaskContents, check_single_values

_LEVELS = np.arange(256) / 255


class _Decoded(NamedTuple):
    digest: str
    histogram: Array  # [channels, 256]
    mask: MaskContents | None


def audit(data: DatasetSplits, decoding: Decoding) -> dict[str, Any]:
    """Return the findings of `check-data`. Images are duplicates if their pixels are equal.

    The mean and the deviation are over every pixel of the first split, which is training's.
    """
    decoding = probed_decoding(data.splits, decoding)
    splits = {name: with_decoding(split, decoding) for name, split in data.by_name.items()}
    unreadable, masks = [], []
    places: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
    histograms: dict[int, Array] = {}  # by the number of channels
    total = sum(map(len, splits.values()))
    with contextlib.closing(Progress("checking", total)) as progress:
        for name, split in splits.items():
            ready = fetched_ahead(range(len(split)), split.fetches)
            for index, found in enumerate(in_parallel(functools.partial(_decode, split), ready)):
                progress.advance()
                if isinstance(found, InputError):
                    unreadable.append(str(found).partition(" Replace or remove it")[0])
                    continue
                places[found.digest].append((name, int(split.rows[index])))
                masks += [found.mask] if found.mask else []
                if name == next(iter(splits)):
                    channels = len(found.histogram)
                    histograms[channels] = found.histogram + histograms.get(channels, 0)
    check_single_values(masks)
    doubled = [group for group in places.values() if len(group) > 1]

    def files(group: list[tuple[str, int]]) -> list[str]:
        image_sources = ((name, splits[name].image_source, row) for name, row in group)
        return [
            f"{name} {image_source.where(row)}"
            if image_source.name(row) == str(row)
            else image_source.where(row)
            for name, image_source, row in image_sources
        ]

    return {
        "layout": data.description,
        "format": data.format or None,
        "images": {name: len(split) for name, split in splits.items()},
        "unreadable": unreadable,
        "duplicates": [files(group) for group in doubled if len(dict(group)) < len(group)],
        "in_both_splits": [files(group) for group in doubled if len(dict(group)) > 1],
        "classes": _class_sizes(objects_behind(data)),
        **_box_findings(objects_behind(data)),
        **_moments(histograms),
        "unused": list(data.unused),
        "why_unused": dict(data.unused),
    }


def _decode(split: Subset, index: int) -> _Decoded | InputError:
    source, row, mask = split.image_source, int(split.rows[index]), None
    try:
        pixels = split.image(index)
        if isinstance(source, AnnotatedSource):
            values = np.unique(source.annotation(row).values).tolist()
            mask = MaskContents(source.mask_where(row), values, None)
    except InputError as error:
        return error
    bands = pixels.reshape(-1, pixels.shape[2]).T
    return _Decoded(
        digest(pixels), np.array([np.bincount(band, minlength=256) for band in bands]), mask
    )


def _moments(histograms: dict[int, Array]) -> dict[str, list[float]]:
    """Return each channel's mean and deviation. A grey image counts in every channel."""
    if not histograms:
        return {"pixel_mean": [], "pixel_std": []}
    most = max(histograms)
    counts = histograms[most] + (histograms.get(1, 0) if most > 1 else 0)
    shares = counts / counts.sum(1, keepdims=True)
    mean = shares @ _LEVELS
    std = np.sqrt((shares * np.square(_LEVELS - mean[:, None])).sum(1))
    return {"pixel_mean": mean.tolist(), "pixel_std": std.tolist()}


def _box_findings(data: DatasetSplits) -> dict[str, Any]:
    """Return the counts of objects and the faults of their annotations, if the data has boxes."""
    counts = {}
    for name, split in data.by_name.items():
        if isinstance(source := split.image_source, BoxSource):
            _, _, kinds, masks, keypoints, _ = source.objects_in(split.rows)
            counts[name] = {
                "boxes": len(kinds),
                "crowds": int((kinds == CROWD).sum()),
                "difficult": int((kinds == DIFFICULT).sum()),
                "images_with_no_object": int((source.counts[split.rows] == 0).sum()),
                "most_in_an_image": int(source.counts[split.rows].max()),
            }
            if masks is not None:
                counts[name]["masks"] = sum(bool(mask.content()) for mask in masks)
            if keypoints is not None:
                counts[name]["keypoints"] = int((keypoints[..., 2] > 0).sum())
                counts[name]["hidden_keypoints"] = int((keypoints[..., 2] == HIDDEN).sum())
    return {"boxes": counts, "box_faults": faults_of(data)} if counts else {}


def _class_sizes(data: DatasetSplits) -> dict[str, dict[str, int]]:
    names = data.class_names + data.test_only_classes
    counts = {}
    for name, split in data.by_name.items() if data.task != "regression" else ():
        if isinstance(split.image_source, BoxSource):
            labels = split.image_source.objects_in(split.rows).labels
            counts[name] = np.bincount(labels, minlength=len(names)).tolist()
        elif split.labels is not None:
            labels = split.labels if split.labels.ndim == 1 else np.nonzero(split.labels)[1]
            counts[name] = np.bincount(labels, minlength=len(names)).tolist()
    return {
        class_name: {name: count[label] for name, count in counts.items()}
        for label, class_name in enumerate(names)
        if any(count[label] for count in counts.values())
    }
