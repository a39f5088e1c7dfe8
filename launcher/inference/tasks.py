"""What `predict` computes and writes for each kind of model, whatever the images come from.

An experiment names its task in `predicts`.
"""

import collections
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import numpy as np
import tifffile
from scipy import ndimage

from launcher.callbacks.pictures import overlay, with_caption, with_legend
from launcher.core.arrays import Array
from launcher.core.files import stream_json, to_csv
from launcher.dataflows import box_results
from launcher.dataflows.box_results import Detections, Result
from launcher.dataflows.formats.images import encode_png
from launcher.dataflows.images import with_channels
from launcher.inference import tiling
from launcher.inference.journal import Record, Records, Writer, npz_of
from launcher.inference.outputs import MARK
from launcher.inference.trained import Trained
from launcher.models import registry
from launcher.models.base.predictor import Predictor

_LARGEST_BATCH = 64
_BATCH_PIXELS = 1 << 26  # of the originals, which wait in memory for their results


class Item(NamedTuple):
    """One input.

    Attributes:
        name: What tables call it.
        stem: The start of its files' names.
        image: Its pixels, or None if it cannot be read.
        fitted: What the network gets of them.
        copy: For a data set, the suffix and the content of its file, if that can stand for it.
        note: What its source wants to keep in the journal.
    """

    name: str
    stem: str = ""
    image: Any = None
    fitted: Any = None
    copy: tuple[str, bytes] | None = None
    note: Any = None


Found = list[tuple[Item, Any]]  # a batch's items, each with its result or, if unreadable, None


class Task:
    """Writes each output of the model's `serve` into one .npz. The other tasks derive from it.

    Attributes:
        endings: Those of each image's files.
        picture: The ending of the file that `draw` gives, if there is one.
        draws: Whether there is a `draw`.
        keeps_images: Whether results need the original's pixels.
    """

    endings: Sequence[str] = ()
    picture = ""
    draws = keeps_images = False

    def __init__(self, trained: Trained) -> None:
        self.model: Any = trained.model
        self._trained, self._weights = trained, trained.pretrained.values
        trainer = self.model.config.trainer
        self.batch_size = trainer.eval_batch_size or min(trainer.batch_size, _LARGEST_BATCH)

    @functools.cached_property
    def network(self) -> Predictor:
        return self.model.predictor(self.model.serve, self._weights)

    def item(self, name: str, stem: str, image: Array | None) -> Item:
        """Return an input that is ready for `results`. Several threads call this."""
        return Item(name, stem, image, None if image is None else self._fit(image))

    def results(self, items: Iterable[Item], keeps_images: bool = False) -> Iterator[Found]:
        """Yield the results in batches. Starting at any batch gives the same batches from there."""
        waiting = collections.deque[list[Item]]()

        def inputs(batches: Iterable[list[Item]]) -> Iterator[Array]:
            for batch in batches:
                waiting.append(batch)
                yield np.stack([item.fitted for item in batch if item.fitted is not None])

        batches = self._batches(items, keeps_images or self.keeps_images)
        for has_any, alike in itertools.groupby(batches, _has_pixels):
            if not has_any:
                yield from ([(item, None) for item in batch] for batch in alike)
                continue
            for outputs in self._outputs(inputs(alike)):
                rows = itertools.count()
                yield [
                    (item, None if item.fitted is None else self._result(outputs, item, next(rows)))
                    for item in waiting.popleft()
                ]

    def plain(self, item: Item, result: Any) -> dict[str, Any]:
        """Return a result as `launcher.predict` does."""
        return result

    def draw(self, item: Item, result: Any) -> Array:
        """Return the picture of a result."""
        raise NotImplementedError

    def files(self, item: Item, result: Any) -> dict[str, bytes]:
        """Return an image's files but its picture, by their names."""
        return {}

    def record(self, found: Found) -> Record:
        """Return what a batch of readable images adds to the files of all results."""
        arrays = {key: np.stack([own[key] for _, own in found]) for key in self._joined(found)}
        arrays = {"files": np.array([item.name for item, _ in found])} | arrays
        return {f"array.{key}": array for key, array in arrays.items()}

    def writers(self) -> dict[str, Writer]:
        """Return the writer of each file of all results."""
        return {self.model.predicted_file: npz_of("array.")}

    def _fit(self, image: Array) -> Array:
        return self.model.crop()(image)

    def _outputs(self, batches: Iterable[Array]) -> Iterator[dict[str, Array]]:
        numbered = ((np.arange(len(images)), [images]) for images in batches)
        return (outputs for _, outputs in self.network.map(numbered))

    def _result(self, outputs: dict[str, Array], item: Item, row: int) -> Any:
        return {name: output[row] for name, output in outputs.items()}

    def _joined(self, found: Found) -> Iterable[str]:
        return found[0][1]

    def _most_pixels(self) -> int:
        return _BATCH_PIXELS

    def _batches(self, items: Iterable[Item], keeps_images: bool) -> Iterator[list[Item]]:
        batch, shape, pixels = list[Item](), None, 0
        most = self._most_pixels() if keeps_images else float("inf")
        for item in items:
            own_shape, own = shape, 0
            if item.fitted is not None:
                own_shape, own = item.fitted.shape, item.image.shape[0] * item.image.shape[1]
            if shape and (own_shape != shape or pixels + own > most):
                yield batch
                batch, pixels = [], 0
            batch.append(item if keeps_images else item._replace(image=None))
            shape, pixels = own_shape, pixels + own
            if len(batch) == self.batch_size or pixels >= most:
                yield batch
                batch, shape, pixels = [], None, 0
        if batch:
            yield batch


class Features(Task):
    """Writes a classifier's features."""

    @functools.cached_property
    def network(self) -> Predictor:
        return self.model.predictor(lambda x: {"features": self.model.features(x)}, self._weights)

    def writers(self) -> dict[str, Writer]:
        return {"features.npz": npz_of("array.")}


class Labels(Task):
    """Writes a table with a row for each image, and prints a line for each."""

    draws = True

    def plain(self, item: Item, result: Any) -> dict[str, Any]:
        titles, (row,), _ = self._table([result])
        return dict(zip(titles, row)) | result

    def draw(self, item: Item, result: Any) -> Array:
        return with_caption(item.image, self._table([result])[2][0])

    def record(self, found: Found) -> Record:
        titles, rows, lines = self._table([result for _, result in found])
        for (item, _), line in zip(found, lines):
            print(f"{item.name}: {line}")
        table = to_csv([item.name, *row] for (item, _), row in zip(found, rows))
        return {"titles": to_csv([["file", *titles]]), "table": table}

    def writers(self) -> dict[str, Writer]:
        def write(records: Records, file: IO[bytes]) -> None:
            for number, record in enumerate(each for each in records() if "table" in each):
                file.write(record["titles"].tobytes() * (number == 0) + record["table"].tobytes())

        return {"predictions.csv": write}

    def _table(self, results: list[dict[str, Array]]) -> tuple[list[str], list[list], list[str]]:
        outputs = {key: np.stack([result[key] for result in results]) for key in results[0]}
        return self.model.task_head.table(outputs)


class Codes(Task):
    """Writes each image's reconstruction, and the codes or the latents of all."""

    picture, draws = "reconstruction.png", True

    def draw(self, item: Item, result: Any) -> Array:
        return np.rint(result["reconstruction"] * 255).astype(np.uint8)

    def writers(self) -> dict[str, Writer]:
        return {"codes.npz": npz_of("array.")}

    def _joined(self, found: Found) -> Iterable[str]:
        return ["latents" if "latents" in found[0][1] else "codes"]


class Masks(Task):
    """Writes each image's mask and overlay and, for instances, their table."""

    picture, draws, keeps_images = "overlay.png", True, True

    @property
    def endings(self) -> list[str]:  # type: ignore[override]
        return ["mask.png", *(["instances.csv"] if self.model.on_instances else [])]

    @functools.cached_property
    def network(self) -> Predictor:
        return self.model.pixel_predictor(self._weights)

    def plain(self, item: Item, result: Any) -> dict[str, Any]:
        mask, types = result
        return {"mask": mask + self.model.first_label} | ({} if types is None else {"types": types})

    def draw(self, item: Item, result: Any) -> Array:
        picture, legend = overlay(item.image, result[0]), self.model.legend()
        if not legend:
            return picture
        tinted = set(np.unique(result[0]).tolist()) - {0}
        return with_legend(picture, [(label, name) for label, name in legend if label in tinted])

    def files(self, item: Item, result: Any) -> dict[str, bytes]:
        (mask, types), model = result, self.model
        files = dict([_mask_file(item.stem, mask + model.first_label, model.on_instances)])
        if model.on_instances:
            table = _instance_table(mask, types, model.class_names)
            files[f"{item.stem}-instances.csv"] = to_csv(table)
        return files

    def record(self, found: Found) -> Record:
        return {}

    def writers(self) -> dict[str, Writer]:
        return {}

    def _fit(self, image: Array) -> Array:
        return with_channels(image, self.model.settings.image_shape[2])

    def _most_pixels(self) -> int:
        return self.model.settings.tile_size**2

    def _outputs(self, batches: Iterable[Array]) -> Iterator[dict[str, Array]]:
        for is_cut, alike in itertools.groupby(batches, lambda x: self.model.is_cut(x.shape[1:3])):
            if not is_cut:
                yield from super()._outputs(alike)
                continue
            for images in alike:
                each = [self.model.tiled(self.network, image) for image in images]
                yield {name: [own[name] for own in each] for name in each[0]}  # type: ignore[misc]

    def _result(self, outputs: dict[str, Array], item: Item, row: int) -> Any:
        return self.model.segment(super()._result(outputs, item, row))


class Boxes(Task):
    """Writes each image's overlay, a table of the confident detections, and all in COCO's format.

    Attributes:
        tile: The side of the tiles that a larger image is cut into, if any.
    """

    picture, draws, keeps_images = "overlay.png", True, True
    tile: int | None = None

    @functools.cached_property
    def network(self) -> Predictor:
        return self.model.predictor(self.model.serve, self._weights, self.model.served_inputs())

    def results(self, items: Iterable[Item], keeps_images: bool = False) -> Iterator[Found]:
        if not self.tile:
            return self.whole_results(items)
        return ([(item, None if item.image is None else self._in_tiles(item))] for item in items)

    def whole_results(self, items: Iterable[Item]) -> Iterator[Found]:
        """Do as `results` does, without tiles."""
        return super().results(items)

    def plain(self, item: Item, result: Detections) -> dict[str, Any]:
        sure, size = result.above(self.model.score_threshold), item.image.shape[:2]
        found = {key: each for key, each in sure._asdict().items() if each is not None}
        if sure.masks is not None:
            found["masks"] = np.zeros((len(sure.masks), *size), bool)
            for whole, (window, inside) in zip(
                found["masks"], (x.pixels(size) for x in sure.masks)
            ):
                whole[window] = inside
        return found | {"class_names": [self.model.class_names[at] for at in sure.classes]}

    def draw(self, item: Item, result: Detections) -> Array:
        return self.model.overlay(item.image, result)

    def record(self, found: Found) -> Record:
        images = [
            (item.name, size := item.image.shape[:2], result.results(size))
            for item, result in found
        ]
        return {"images": json.dumps(images).encode()}

    def writers(self) -> dict[str, Writer]:
        model, names = self.model, self.model.class_names

        def table(records: Records, file: IO[bytes]) -> None:
            pairs = ((name, each) for name, _, results in _recorded(records) for each in results)
            sure = (pair for pair in pairs if pair[1].score >= model.score_threshold)
            for row in box_results.detections_table(sure, names, model.table_columns):
                file.write(to_csv([row]))

        def coco(records: Records, file: IO[bytes]) -> None:
            sources = [name for name, *_ in _recorded(records, with_results=False)]
            found = (results for *_, results in _recorded(records))
            dataset, target = model.config.dataset, model.target_type
            stream_json(box_results.coco_results(sources, found, names, dataset, target), file)

        return {"detections.csv": table, "coco-results.json": coco}

    def _fit(self, image: Array) -> Array:
        return self.model.crop()(with_channels(image, self.model.settings.image_shape[2]))

    def _result(self, outputs: dict[str, Array], item: Item, row: int) -> Detections:
        size = item.image.shape[:2]
        found = Detections.of(outputs, row, self.model.crop().factors(size))
        return found._replace(boxes=np.minimum(found.boxes, size[::-1] * 2))

    def _in_tiles(self, item: Item) -> Detections:
        assert self.tile
        grid = tiling.OverlappingTiles(item.image.shape[:2], (self.tile, self.tile))
        tiles = (self.item("", "", item.image[grid.window(at)]) for at in range(len(grid)))
        results = itertools.chain.from_iterable(self.whole_results(tiles))
        each = (grid.owned(at, result) for at, (_, result) in enumerate(results))
        found = Detections.joined(list(grid.merged(each)))
        return found.take(np.argsort(-found.scores, kind="stable"))


class DataSet(Boxes):
    """Writes the images, and their confident detections as COCO's annotations."""

    picture = ""

    def name_of(self, stem: str, suffix: str | None) -> str:
        """Return the name of an image's copy. Without the suffix of a file, it is a PNG."""
        return f"images/{stem}{'.png' if suffix is None else suffix}"

    def files(self, item: Item, result: Any) -> dict[str, bytes]:
        return {self._name(item): item.copy[1] if item.copy else encode_png(item.image)}

    def record(self, found: Found) -> Record:
        threshold = self.model.score_threshold
        return super().record(
            [
                (x._replace(name=PurePath(self._name(x)).name), own.above(threshold))
                for x, own in found
            ]
        )

    def writers(self) -> dict[str, Writer]:
        model, pretrained = self.model, self._trained.pretrained
        more: dict[str, Any] = {"supercategory": ""}
        if keypoints := model.export_facts().get("keypoint_names"):
            more |= {"keypoints": keypoints, "skeleton": [[a + 1, b + 1] for a, b in model.edges]}
        categories = [{"name": name} | more for name in model.class_names]
        maker = {
            "experiment": registry.short_name(self._trained.name),
            "weights": pretrained.name,
            "fingerprint": pretrained.fingerprint(),
            "score_threshold": model.score_threshold,
        }

        def write(records: Records, file: IO[bytes]) -> None:
            images = (each[:2] for each in _recorded(records, with_results=False))
            found = (results for *_, results in _recorded(records))
            stream_json(box_results.coco_data_set(images, found, categories, maker), file)

        return {"annotations/instances_default.json": write}

    def _name(self, item: Item) -> str:
        return self.name_of(item.stem, item.copy[0] if item.copy else None)


TASKS: dict[str, Callable[[Trained], Task]] = {
    "arrays": Task,
    "labels": lambda x: Labels(x) if x.model.settings.num_labels else Features(x),
    "codes": Codes,
    "masks": Masks,
    "boxes": Boxes,
}


def _has_pixels(batch: list[Item]) -> bool:
    return any(item.fitted is not None for item in batch)


def _recorded(records: Records, with_results: bool = True) -> Iterator[tuple[str, Any, list]]:
    """Yield the name, the size and the detections of each image."""
    for record in (each for each in records() if "images" in each):
        for name, size, results in json.loads(record["images"].tobytes()):
            yield name, size, list(map(Result._make, results if with_results else ()))


def _mask_file(stem: str, mask: Array, of_instances: bool) -> tuple[str, bytes]:
    if mask.max() < 1 << 16:
        dtype = np.uint16 if of_instances or mask.max() > 255 else np.uint8
        return f"{stem}-mask.png", encode_png(mask.astype(dtype))
    file = io.BytesIO()
    tifffile.imwrite(file, mask.astype(np.int32), compression="zlib", software=MARK.decode())
    return f"{stem}-mask.tif", file.getvalue()


def _instance_table(mask: Array, types: Array | None, names: Sequence[str]) -> list[list]:
    rows: list[list] = [["id", "centre_x", "centre_y", "area", "type"]]
    for number, box in enumerate(ndimage.find_objects(mask), 1):
        y, x = np.nonzero(mask[box] == number)
        centre = [
            round(float(pixels.mean() + side.start), 2)
            for pixels, side in ((x, box[1]), (y, box[0]))
        ]
        rows.append([number, *centre, len(x), "" if types is None else names[types[number]]])
    return rows
