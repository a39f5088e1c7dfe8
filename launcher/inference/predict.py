"""The command `predict`: running a model on image files in batches, and writing its results.

There is one writer for each kind of output. An experiment names its writer in `predicts`.
"""

import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import ndimage

from launcher.callbacks.pictures import overlay
from launcher.core.arrays import Array, Weights
from launcher.core.console import Progress
from launcher.core.environment import usable_cpus
from launcher.core.errors import InputError
from launcher.core.files import to_csv, to_json
from launcher.dataflows import box_results
from launcher.dataflows.box_results import Detections
from launcher.dataflows.datasets.probe import as_trained_on
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.formats.arrays import read_npz
from launcher.dataflows.formats.images import encode_png
from launcher.dataflows.images import ImageExamples, with_channels
from launcher.dataflows.stream import in_order
from launcher.inference.outputs import Outputs
from launcher.inference.samples import sample_stem
from launcher.inference.trained import Trained
from launcher.models import registry
from launcher.models.base.box_experiment import BoxExperiment
from launcher.models.base.capabilities import BLOCK, FeatureExtractor, Tokenizer
from launcher.models.base.code_experiment import CodeExperiment
from launcher.models.base.context import Frozen
from launcher.models.base.dataset_experiment import DatasetExperiment
from launcher.models.base.image_experiment import ImageExperiment
from launcher.models.base.mask_experiment import MaskExperiment
from launcher.models.base.predictor import TowerFunction

if TYPE_CHECKING:
    from launcher.models.classifier import Classifier

OutputFiles = Iterator[tuple[str, bytes]]  # the name and the content of each file
Work = tuple[
    list[str], OutputFiles
]  # the names that can be checked beforehand, and the files to come

_LARGEST_BATCH = 64
_COPIES = "images/"  # of the inputs, in a COCO data set


def predict_images(
    trained: Trained, inputs: Subset, out: Path, features: bool, as_coco: bool = False
) -> None:
    """Write a model's results for `inputs` into the folder `out`.

    They may be its backbone's `features` instead, or a COCO data set.
    """
    model, name = trained.model, type(trained.model).__name__
    if features and not isinstance(model, FeatureExtractor):
        raise InputError(f"--features: {name} has no vector for an image. Use classifier.")
    if not isinstance(model, DatasetExperiment):
        raise InputError(f"{name} does not predict from images.")
    sources = [Path(inputs.name(index)) for index in range(len(inputs))]
    writer = _WRITERS["features" if features else model.predicts]
    if as_coco:
        if features or not isinstance(model, BoxExperiment):
            raise InputError(
                f"--format coco: is for detections, and {name} gives none. Leave it out."
            )
        maker = {
            "experiment": registry.short_name(trained.name),
            "weights": trained.pretrained.name,
        }
        writer = functools.partial(
            _data_set, maker=maker | {"fingerprint": trained.pretrained.fingerprint()}
        )
    work = writer(model, trained.pretrained.values, as_trained_on(inputs, model.config))
    _write(work, trained.outputs("--out", sources), out)


def decode_codes(trained: Trained, archive: Path, out: Path) -> None:
    """Write the images that an .npz of a tokenizer's codes stands for."""
    _write(_decoded(trained, archive), trained.outputs("--out", [archive]), out)


def _write(work: Work, outputs: Outputs, out: Path) -> None:
    names, files = work
    for name in names:
        outputs.check(out / name, (Path(name).suffix,))
    for name, content in files:
        path = out / name
        outputs.check(path, (path.suffix,))  # Some names are known only once the result is.
        if name.startswith(_COPIES):  # A mark would hide that they are copies.
            outputs.write_together({path: content})
        else:
            outputs.write(path, content)
        print(path)


def _batches(
    model: ImageExperiment, function: TowerFunction, weights: Weights, inputs: Subset
) -> Iterator[tuple[Array, dict[str, Array]]]:
    """Yield the indices and `function`'s outputs for each batch of `inputs`."""
    trainer, examples = model.config.trainer, ImageExamples(inputs, model.crop())
    size = trainer.eval_batch_size or min(trainer.batch_size, _LARGEST_BATCH)
    batches = in_order(examples, range(len(inputs)), size, usable_cpus())
    with contextlib.closing(Progress("images", len(inputs))) as progress:
        images = ((indices, batch[:1]) for indices, batch in batches)
        for indices, outputs in model.predictor(function, weights).map(images):
            progress.advance(len(indices))
            yield indices, outputs


def _npz(
    model: ImageExperiment, function: TowerFunction, weights: Weights, inputs: Subset, name: str
) -> Work:
    def files() -> OutputFiles:
        batches = [outputs for _, outputs in _batches(model, function, weights, inputs)]
        arrays = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
        yield name, _npz_with_files(inputs, arrays)

    return [name], files()


def _arrays(model: ImageExperiment, weights: Weights, inputs: Subset) -> Work:
    """Write each output of `serve` into one .npz."""
    return _npz(model, model.serve, weights, inputs, model.predicted_file)


def _features(model: "Classifier", weights: Weights, inputs: Subset) -> Work:
    return _npz(model, lambda x: {"features": model.features(x)}, weights, inputs, "features.npz")


def _labels(model: "Classifier", weights: Weights, inputs: Subset) -> Work:
    """Write a table with a row for each image, and print a line for each."""
    if not model.settings.num_labels:  # weights without a head
        return _features(model, weights, inputs)
    name = "predictions.csv"

    def files() -> OutputFiles:
        table: list[list] = []
        for indices, outputs in _batches(model, model.serve, weights, inputs):
            titles, rows, lines = model.task_head.table(outputs)
            table = table or [["file", *titles]]
            for index, row, line in zip(indices, rows, lines):
                table.append([inputs.name(index), *row])
                print(f"{inputs.name(index)}: {line}")
        yield name, to_csv(table)

    return [name], files()


def _codes(model: ImageExperiment, weights: Weights, inputs: Subset) -> Work:
    """Write each image's reconstruction, and the codes of all."""
    names = [*(f"{stem}-reconstruction.png" for stem in _output_stems(inputs)), "codes.npz"]

    def files() -> OutputFiles:
        codes = []
        for indices, outputs in _batches(model, model.serve, weights, inputs):
            codes.append(outputs["codes"])
            images = np.rint(outputs["reconstruction"] * 255).astype(np.uint8)
            yield from ((names[index], encode_png(image)) for index, image in zip(indices, images))
        yield names[-1], _npz_with_files(inputs, {"codes": np.concatenate(codes)})

    return names, files()


def _masks(model: MaskExperiment, weights: Weights, inputs: Subset) -> Work:
    """Write each image's mask and overlay and, for instances, their table."""
    stems = _output_stems(inputs)
    endings = ["mask.png", "overlay.png", *(["instances.csv"] if model.on_instances else [])]

    def files() -> OutputFiles:
        network = model.predictor(model.pixel_outputs, weights, [model.image_input()])
        for index, stem in enumerate(stems):
            image = inputs.image(index)
            pixels = with_channels(image, model.settings.image_shape[2])
            mask, types = model.segment(model.tiled(network, pixels))
            yield _mask_file(stem, mask + model.first_label, model.on_instances)
            yield f"{stem}-overlay.png", encode_png(overlay(image, mask))
            if model.on_instances:
                yield (
                    f"{stem}-instances.csv",
                    to_csv(_instance_table(mask, types, model.class_names)),
                )

    return [f"{stem}-{ending}" for stem in stems for ending in endings], files()


def detector_of(model: BoxExperiment, weights: Weights) -> Callable[[Array], Detections]:
    """Return the function from an image of any size to its detections, in its own pixels."""
    network, letterbox = model.predictor(model.serve, weights, model.served_inputs()), model.crop()

    def detect(image: Array) -> Detections:
        fitted = letterbox(with_channels(image, model.settings.image_shape[2]))
        found = Detections.of(network(fitted[None]), factors=letterbox.factors(image.shape[:2]))
        return found._replace(boxes=np.minimum(found.boxes, image.shape[1::-1] * 2))

    return detect


def _data_set(
    model: BoxExperiment, weights: Weights, inputs: Subset, maker: dict[str, str]
) -> Work:
    """Write the images, and their confident detections as COCO's annotations.

    An image is copied, unless EXIF turns it, which not every tool would, or it is a TIFF's page.
    """
    source, coco = inputs.image_source, "annotations/instances_default.json"
    rows = inputs.rows.tolist()
    is_copied = [
        Path(source.name(row)).is_file() and source.header(row).orientation == 1 for row in rows
    ]
    names = [
        stem + (PurePath(source.name(row)).suffix if copies else ".png")
        for stem, row, copies in zip(_output_stems(inputs), rows, is_copied)
    ]

    def files() -> OutputFiles:
        images, found, detect = [], [], detector_of(model, weights)
        for at, image in enumerate(map(inputs.image, range(len(inputs)))):
            images.append((names[at], image.shape[:2]))
            found.append(detect(image).above(model.score_threshold).results(image.shape[:2]))
            yield (
                _COPIES + names[at],
                (is_copied[at] and source.encoded(rows[at])) or encode_png(image),
            )
        more: dict[str, Any] = {"supercategory": ""}
        if keypoints := model.export_facts().get("keypoint_names"):
            more |= {"keypoints": keypoints, "skeleton": [[a + 1, b + 1] for a, b in model.edges]}
        categories = [{"name": name} | more for name in model.class_names]
        about = maker | {"score_threshold": model.score_threshold}
        yield coco, to_json(box_results.coco_data_set(images, found, categories, about))

    return [*(_COPIES + name for name in names), coco], files()


def _boxes(model: BoxExperiment, weights: Weights, inputs: Subset) -> Work:
    """Write each image's overlay, a table of the confident detections, and all in COCO's format."""
    overlays = [f"{stem}-overlay.png" for stem in _output_stems(inputs)]
    table, coco = "detections.csv", "coco-results.json"

    def files() -> OutputFiles:
        found, detect = [], detector_of(model, weights)
        for index, name in enumerate(overlays):
            own = detect(image := inputs.image(index))
            found.append(own.results(image.shape[:2]))
            yield name, encode_png(model.overlay(image, own))
        sources, classes = [inputs.name(index) for index in range(len(inputs))], model.class_names
        pairs = ((source, each) for source, results in zip(sources, found) for each in results)
        sure = [(source, each) for source, each in pairs if each.score >= model.score_threshold]
        yield table, to_csv(box_results.detections_table(sure, classes, model.table_columns))
        dataset, target = model.config.dataset, model.target_type
        yield coco, to_json(box_results.coco_results(sources, found, classes, dataset, target))

    return [*overlays, table, coco], files()


_WRITERS: dict[str, Callable[[Any, Weights, Subset], Work]] = {
    "arrays": _arrays,
    "features": _features,
    "labels": _labels,
    "codes": _codes,
    "masks": _masks,
    "boxes": _boxes,
}


def _decoded(trained: Trained, path: Path) -> Work:
    """Write a PNG for each grid in an .npz's `codes`."""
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
    given = (
        (PurePath(file).stem for file in files) if is_named else map(sample_stem, range(len(codes)))
    )
    names = [f"{stem}-decoded.png" for stem in _distinct_stems(given)]

    def decode() -> OutputFiles:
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


def _npz_with_files(inputs: Subset, arrays: dict[str, Array]) -> bytes:
    """Return an .npz of `arrays` and of `files`, the name of the image in each row."""
    file = io.BytesIO()
    names = np.array([inputs.name(index) for index in range(len(inputs))])
    np.savez(file, files=names, **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def _output_stems(inputs: Subset) -> list[str]:
    """Return a distinct file name, without folder or extension, for each input."""
    return _distinct_stems(PurePath(inputs.name(index)).stem for index in range(len(inputs)))


def _distinct_stems(given: Iterable[str]) -> list[str]:
    """Return the same names, with a number after each that clashes with an earlier one."""
    taken: set[str] = set()
    stems = []
    for index, stem in enumerate(given):
        choices = itertools.chain(
            [stem], (f"{stem}-{number}" for number in itertools.count(index + 1))
        )
        stems.append(next(choice for choice in choices if choice.casefold() not in taken))
        taken.add(stems[-1].casefold())
    return stems


def _mask_file(stem: str, mask: Array, of_instances: bool) -> tuple[str, bytes]:
    if mask.max() < 1 << 16:
        return f"{stem}-mask.png", encode_png(
            mask.astype(np.uint16 if of_instances or mask.max() > 255 else np.uint8)
        )
    import tifffile

    file = io.BytesIO()
    tifffile.imwrite(file, mask.astype(np.int32), compression="zlib")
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
