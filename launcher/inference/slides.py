"""Predicts on a whole slide, tile by tile, and writes a tiled mask and GeoJSON."""

import collections
import functools
import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
import tifffile

from launcher.callbacks.pictures import coloured
from launcher.core.arrays import Array
from launcher.core.files import temporary_folder
from launcher.core.threads import in_parallel
from launcher.dataflows.box_results import Detections
from launcher.dataflows.examples import by_bands
from launcher.dataflows.formats.arrays import read_npz
from launcher.dataflows.formats.images import UnreadableImage
from launcher.dataflows.formats.slides import Slide
from launcher.dataflows.images import with_channels
from launcher.dataflows.instance_masks import Window, corners_of
from launcher.inference.journal import Record, Records, Step, Writer
from launcher.inference.outputs import MARK
from launcher.inference.tasks import Boxes, Masks, Task
from launcher.inference.tiling import (
    WIDEST_MARGIN,
    Grid,
    Instance,
    Outputs,
    OverlappingTiles,
    instances_of_cell,
    size_of,
    within,
)

MASK, OBJECTS = "mask.tif", "objects.geojson"

_FLAT = 6  # grey levels that an empty tile's blocks of 4 x 4 pixels may span
_RIM = 16  # pixels around a tile that must be flat too
_PROBED_SIDE = 128
_MASK_TILE = 512


def flat_colour(pixels: Array) -> tuple[int, ...] | None:
    """Return the colour of pixels that show nothing but noise, and else None."""
    height, width = (-(-side // 4) for side in pixels.shape[:2])
    blocks = by_bands(pixels, cv2.resize, (width, height), interpolation=cv2.INTER_AREA)
    bands = np.ascontiguousarray(blocks.reshape(height * width, -1).T)
    low, high = bands.min(axis=1).astype(int), bands.max(axis=1).astype(int)
    return tuple(((low + high) // 2).tolist()) if (high - low).max() <= _FLAT else None


class _Tiled:
    """The work on a slide. A damaged tile counts as empty, and is listed as a fault."""

    def __init__(self, task: Task, slide: Slide) -> None:
        self._task: Any = task
        self._model, self._slide, self._faults = task.model, slide, dict[int, str]()

    def _read(self, number: int, window: Window) -> Array | None:
        try:
            return self._slide.region(window)
        except UnreadableImage as error:
            place = f"x {window[1].start}, y {window[0].start}"
            self._faults[number] = f"the tile at {place} is left empty ({error.reason})"
            return None

    def _with_fault(self, number: int, record: Record) -> Record:
        return {**record, "faults": [self._faults[number]]} if number in self._faults else record


class Segmenter(_Tiled):
    """Finds a slide's classes or instances. Each step is a tile."""

    def __init__(self, task: Masks, slide: Slide) -> None:
        super().__init__(task, slide)
        tiles = self._model.tiles(self._model.settings.tile_margin, multiple=16)  # as TIFF needs
        self._grid, self._margin = Grid(slide.size, (tiles.side, tiles.side)), tiles.margin
        self._computed: dict[int, Path | int] = {}  # a file of outputs, or an empty tile's class
        self._class_of = functools.cache(self._probe)

    def __len__(self) -> int:
        return len(self._grid)

    def steps(self, start: int) -> Iterator[Step]:
        """Yield a step for each tile. Outputs wait on the disk until their neighbours are done."""
        grid = self._grid
        behind = (math.ceil(WIDEST_MARGIN / grid.cell[0]) + 1) * grid.columns
        with temporary_folder("launcher-slide-") as self._scratch:
            for number in range(start, len(grid)):
                yield Step(number + 1, records=[self._with_fault(number, self._record(number))])
                for old in [old for old in self._computed if old < number - behind]:
                    if isinstance(found := self._computed.pop(old), Path):
                        found.unlink()

    def writers(self) -> dict[str, Writer]:
        if not self._model.on_instances:
            return {MASK: self._write_classes}
        names, slide = self._model.class_names, self._slide

        def features(records: Records) -> Iterator[dict[str, Any]]:
            for each in itertools.chain.from_iterable(map(_instances, records())):
                yield _feature(_outline(each, slide), each.label, names, {})

        return {
            MASK: lambda x, file: _write_ids(map(_instances, x()), self._grid, slide, file),
            OBJECTS: lambda x, file: _write_features(features(x), file),
        }

    def _record(self, number: int) -> Record:
        if self._model.on_instances:
            found = list(instances_of_cell(self._grid, number, self._outputs, self._model.segment))
            places = [(y.start, y.stop, x.start, x.stop, label) for (y, x), _, label in found]
            pixels = np.concatenate([np.zeros(0, bool), *(each.pixels.ravel() for each in found)])
            return {"places": places, "pixels": np.packbits(pixels)} if found else {}
        if (outputs := self._outputs(number)) is None:
            return {"class": self._computed[number]}
        tile = np.zeros(self._grid.cell, self._dtype)
        mask = self._model.segment(outputs)[0] + self._model.first_label
        tile[: mask.shape[0], : mask.shape[1]] = mask
        return {"tile": zlib.compress(tile.tobytes())}

    def _outputs(self, number: int) -> Outputs | None:
        if number not in self._computed:
            ahead = range(number, min(number + 4 * len(self._model.devices.names), len(self._grid)))
            self._compute([each for each in ahead if each not in self._computed])
        return read_npz(found) if isinstance(found := self._computed[number], Path) else None

    def _compute(self, numbers: list[int]) -> None:
        grid, tiles, margin = self._grid, {}, max(self._margin, _RIM)
        regions = in_parallel(lambda at: self._read(at, grid.window(at, margin)), numbers)
        for number, pixels in zip(numbers, regions):
            if pixels is None:
                self._computed[number] = 0
                continue
            pixels = with_channels(pixels, self._model.settings.image_shape[2])
            read = grid.window(number, margin)
            colour = flat_colour(pixels[within(grid.window(number, _RIM), read)])
            label = None if colour is None else self._class_of(colour)
            if label is None or (label and self._model.on_instances):
                tiles[number] = [pixels[within(grid.window(number, self._margin), read)]]
            else:
                self._computed[number] = label
        for number, outputs in zip(tiles, self._task.network.map_tiles(tiles.values())):
            core = within(grid.window(number), grid.window(number, self._margin))
            self._computed[number] = path = self._scratch / f"{number}.npz"
            arrays: dict[str, Any] = {name: x[core] for name, x in outputs.items()}
            np.savez(path, **arrays)

    def _probe(self, colour: tuple[int, ...]) -> int:
        """Return the class that the network gives the middle of a picture of one colour."""
        picture = np.full((1, _PROBED_SIDE, _PROBED_SIDE, len(colour)), colour, np.uint8)
        first = next(iter(self._task.network(picture).values()))
        return int(first[0, _PROBED_SIDE // 2, _PROBED_SIDE // 2])

    @property
    def _dtype(self) -> Any:
        return np.min_scalar_type(len(self._model.class_names) - 1 + self._model.first_label)

    def _write_classes(self, records: Records, file: IO[bytes]) -> None:
        def tile(record: Record) -> bytes:
            if "tile" in record:
                return record["tile"].tobytes()
            return _flat_tile(self._grid.cell, int(record["class"]) + first, self._dtype)

        first = self._model.first_label
        _write_tiles(map(tile, records()), self._grid, self._dtype, self._slide, file)


class Detector(_Tiled):
    """Finds a slide's boxes, with their masks or keypoints. Each step is a batch of tiles."""

    def __init__(self, task: Boxes, slide: Slide) -> None:
        super().__init__(task, slide)
        tile = (task.tile,) * 2 if task.tile else self._model.settings.image_shape[:2]
        self._tiles = OverlappingTiles(slide.size, tile)

    def __len__(self) -> int:
        return len(self._tiles)

    def steps(self, start: int) -> Iterator[Step]:
        def read(number: int) -> Array | None:
            pixels = self._read(number, self._tiles.window(number))
            return pixels if pixels is not None and flat_colour(pixels) is None else None

        task, threshold, done = self._task, self._model.score_threshold, start
        regions = in_parallel(read, range(start, len(self)))
        for batch in task.whole_results(task.item("", "", pixels) for pixels in regions):
            records = [
                self._with_fault(at, {})
                if found is None
                else self._tiles.owned(at, found.above(threshold)).stored()
                for at, (_, found) in enumerate(batch, done)
            ]
            done += len(batch)
            yield Step(done, records=records)

    def writers(self) -> dict[str, Writer]:
        names, slide = self._model.class_names, self._slide
        keypoints = self._model.export_facts().get("keypoint_names", ())

        def merged(records: Records) -> Iterator[Detections]:
            return self._tiles.merged(map(Detections.restored, records()))

        def features(records: Records) -> Iterator[dict[str, Any]]:
            for found in merged(records):
                masks = self._instances(found)
                for at, (box, score, label) in enumerate(zip(*found[:3])):
                    shape = _outline(masks[at], slide) if masks else None
                    measurements = {"score": round(float(score), 4)}
                    for name, row in zip(keypoints, found.keypoints[at] if keypoints else ()):  # type: ignore[index]
                        values = (row * [*slide.scale, 1]).round(2).tolist()
                        measurements |= {
                            f"{name}_{k}": x for k, x in zip(("x", "y", "confidence"), values)
                        }
                    shape = shape or [[_ring(corners_of(box), slide)]]
                    yield _feature(shape, int(label), names, measurements)

        writers: dict[str, Writer] = {OBJECTS: lambda x, file: _write_features(features(x), file)}
        if self._model.target_type.has_masks:
            writers[MASK] = lambda x, file: _write_ids(
                map(self._instances, merged(x)), self._tiles, slide, file
            )
        return writers

    def _instances(self, found: Detections) -> list[Instance]:
        masks = () if found.masks is None else found.masks
        placed = zip((mask.pixels(self._slide.size) for mask in masks), found.classes)
        return [Instance(window, pixels, label) for (window, pixels), label in placed]


def _instances(record: Record) -> list[Instance]:
    if "places" not in record:
        return []
    found, start, pixels = [], 0, np.unpackbits(record["pixels"]).view(bool)
    for top, bottom, left, right, label in record["places"].tolist():
        own = pixels[start : (start := start + (bottom - top) * (right - left))]
        window = slice(top, bottom), slice(left, right)
        found.append(Instance(window, np.reshape(own, size_of(window)), label))
    return found


def _write_ids(
    instances: Iterable[list[Instance]],
    made_in: Grid | OverlappingTiles,
    slide: Slide,
    file: IO[bytes],
) -> None:
    """Write a mask in which the instances of all tiles count from 1, as in the GeoJSON."""
    grid, ids, remaining = (
        Grid(slide.size, (_MASK_TILE,) * 2),
        itertools.count(1),
        enumerate(instances),
    )
    waiting: dict[int, list[tuple[int, Instance]]] = collections.defaultdict(list)

    def tiles() -> Iterator[bytes]:
        reached = 0  # No instance that is still to come starts above this row.
        for number in range(len(grid)):
            cell = grid.window(number)
            while reached < cell[0].stop and (made := next(remaining, None)):
                reached = made_in.window(made[0])[0].start - _MASK_TILE
                for each, own in zip(made[1], ids):
                    for under in grid.under(each.window) if each.pixels.size else ():
                        waiting[under].append((own, each))
            if number not in waiting:
                yield _flat_tile(grid.cell, 0, np.uint32)
                continue
            tile = np.zeros(grid.cell, np.uint32)
            for own, (window, pixels, _) in reversed(waiting.pop(number)):
                tile[within(window, cell)][pixels[within(cell, window)]] = own
            yield zlib.compress(tile.tobytes(), 3)

    _write_tiles(tiles(), grid, np.uint32, slide, file)


@functools.lru_cache(16)
def _flat_tile(size: tuple[int, int], value: int, dtype: Any) -> bytes:
    return zlib.compress(np.full(size, value, dtype).tobytes())


def _write_tiles(
    tiles: Iterator[bytes], grid: Grid, dtype: Any, slide: Slide, file: IO[bytes]
) -> None:
    scale: Any = (
        {"resolution": (1e4 / slide.mpp,) * 2, "resolutionunit": "CENTIMETER"} if slide.mpp else {}
    )
    tifffile.imwrite(
        file,
        tiles,
        shape=grid.size,
        dtype=dtype,
        tile=grid.cell,
        compression="zlib",
        bigtiff=True,
        software=MARK.decode(),
        **scale,
    )


def _outline(instance: Instance, slide: Slide) -> list[list[list]]:
    """Return the polygons along the edges of an instance's pixels, each with its holes."""
    if not instance.pixels.any():
        return []
    # At twice the size, the centres of the outermost pixels round to the corners of the real ones.
    doubled = instance.pixels.repeat(2, axis=0).repeat(2, axis=1).astype(np.uint8)
    contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    corner, polygons = (instance.window[1].start, instance.window[0].start), dict[int, list]()
    for at in np.argsort(tree[0, :, 3], kind="stable").tolist():  # the outer ones first
        points = (contours[at][:, 0] + 1) // 2
        points = points[(points != np.roll(points, 1, axis=0)).any(axis=1)]
        parent = int(tree[0, at, 3])
        polygons.setdefault(at if parent < 0 else parent, []).append(_ring(points + corner, slide))
    return list(polygons.values())


def _ring(points: Array, slide: Slide) -> list:
    """Return a closed ring in the pixels of level 0."""
    scaled = (np.vstack([points, points[:1]]) * slide.scale).round(2)
    return (scaled if (scaled % 1).any() else scaled.astype(int)).tolist()


def _feature(
    polygons: list, label: int, names: tuple[str, ...], measurements: dict[str, float]
) -> dict[str, Any]:
    """Return an object as QuPath writes one."""
    is_one = len(polygons) == 1
    geometry: dict[str, Any] = {"type": "Polygon" if is_one else "MultiPolygon"}
    geometry["coordinates"] = polygons[0] if is_one else polygons
    properties: dict[str, Any] = {"objectType": "detection", "measurements": measurements}
    if label >= 0:
        properties["classification"] = {"name": names[label], "color": _colour(label)}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


@functools.cache
def _colour(label: int) -> list[int]:
    return coloured(np.array([[label + 1]]))[0, 0].tolist()


def _write_features(features: Iterable[dict[str, Any]], file: IO[bytes]) -> None:
    file.write(b'{"type": "FeatureCollection", "software": "%s", "features": [' % MARK)
    for number, feature in enumerate(features, 1):
        feature["properties"]["measurements"]["id"] = number
        file.write(
            b"," * (number > 1) + b"\n" + json.dumps(feature, separators=(",", ":")).encode()
        )
    file.write(b"\n]}\n")
