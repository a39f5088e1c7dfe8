"""The picture of a model's worst validation examples, with the truth and the prediction."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special
from tensorpack import Inferencer

from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.pictures import Cell, captioned_grid, short_name
from launcher.core.arrays import Array, Weights
from launcher.dataflows.datasets.wnids import english_names
from launcher.inference.evaluator import Evaluator
from launcher.models.base.capabilities import Illustrator
from launcher.models.base.experiment import Experiment
from launcher.models.base.image_experiment import ImageExperiment

_SIDE, _WIDTH_OF_SCENES = 200, 750  # in pixels: of an image, and of an illustration's panels


def why_not_drawn(model: Experiment, loader: Evaluator) -> str | None:
    """Return why the model's examples cannot be drawn, or None if they can."""
    spec = model.get_input_signature()[0]
    if spec.shape.rank != 4 or not (spec.dtype == tf.uint8 or spec.shape[3] in (1, 3)):
        return "its first input is not a batch of images"
    if not loader.is_seekable:
        return "a DataFlow cannot give an example again; use launcher.Examples"
    return None


def draw_mistakes(
    model: Experiment,
    weights: Weights,
    loader: Evaluator,
    metrics: Sequence[Inferencer],
    count: int,
) -> Array | None:
    """Draw up to `count` examples, the worst first, by what `metrics` have just measured.

    Returns None if they have no value for each example.
    """
    columns: dict[str, Array] = {}
    for metric in metrics:
        columns |= metric.columns() if isinstance(metric, Metric) else {}
    ranked = {name: columns[name] for name in model.worst_by(columns)}
    if not ranked or any(values.shape != (loader.size,) for values in ranked.values()):
        return None
    sign = -1 if list(ranked) == [model.best_metric] and model.best_mode == "max" else 1
    order = np.argsort(-sign * np.sum(list(ranked.values()), axis=0, dtype=float), kind="stable")
    if isinstance(model, Illustrator):
        indices, side = order[: -(-count // 2)].tolist(), _WIDTH_OF_SCENES // len(model.panel_names)
        caption = ", ".join(model.panel_names)
        cells = [Cell(panels, caption) for panels in model.illustrate(weights, indices)]
    else:
        indices, side = order[:count].tolist(), _SIDE
        cells = list(_cells(model, weights, loader, indices))
    captioned = []
    for cell, index in zip(cells, indices):
        figures = ", ".join(f"{name} {values[index]:.3g}" for name, values in ranked.items())
        lines = [short_name(loader.name(index)), figures.replace("_", " "), cell.caption]
        captioned.append(cell._replace(caption="\n".join(filter(None, lines))))
    return captioned_grid(captioned, side, model.legend() if isinstance(model, Illustrator) else ())


def in_words(model: Experiment, target: Array) -> str:
    """Return an image's class, its several labels or its numbers."""
    names = english_names(tuple(model.class_names))
    if target.dtype.kind == "f":
        return ", ".join(f"{value:g}" for value in np.atleast_1d(target))
    labels = np.flatnonzero(target).tolist() if target.ndim else [int(target)]
    return ", ".join(names[x] if 0 <= x < len(names) else str(x) for x in labels) or "(none)"


def _cells(
    model: Experiment, weights: Weights, loader: Evaluator, indices: list[int]
) -> Iterator[Cell]:
    """Yield each image, beside the images that the model makes of it or above its classes."""

    def outputs(*inputs: tf.Tensor) -> Mapping[str, tf.Tensor]:
        serves = isinstance(model, ImageExperiment) and type(model).serve is not Experiment.serve
        if serves and len(model.served_inputs()) == 1:
            return model.serve(inputs[0])
        return model.outputs(None, *inputs)

    network = model.predictor(outputs, weights, model.get_input_signature())
    with contextlib.closing(network):
        for batch in loader.picked(indices):
            found, (image, *targets) = network(*batch), (column[0] for column in batch)
            made = [rows[0] for rows in found.values() if _is_like(image, rows.shape[1:])][:1]
            if made:
                wanted = [target for target in targets if _is_like(image, np.shape(target))][:1]
                yield Cell(list(map(_as_pixels, [image, *wanted, *made])), "")
                continue
            lines = []
            if targets and np.ndim(targets[0]) < 2 and targets[0].dtype.kind in "iuf":
                lines.append(f"true: {in_words(model, targets[0])}")
            if predicted := _predicted(model, found):
                lines.append(f"predicted: {predicted}")
            yield Cell([_as_pixels(image)], "\n".join(lines))


def _predicted(model: Any, outputs: dict[str, Array]) -> str | None:
    if hasattr(model, "task_head"):
        return model.task_head.table(outputs)[2][0]
    scores = outputs.get("probabilities", outputs.get("logits"))
    if scores is None or scores.ndim != 2:
        return None
    shares = scores[0] if "probabilities" in outputs else special.softmax(scores[0])
    return f"{in_words(model, shares.argmax())} ({shares.max():.3f})"


def _is_like(image: Array, shape: tuple[int, ...]) -> bool:
    return shape in ((*image.shape[:2], 1), (*image.shape[:2], 3), image.shape)


def _as_pixels(image: Array) -> Array:
    """Return uint8 pixels. Values of 0 to 1 are scaled as that, and others by their own range."""
    if image.dtype == np.uint8:
        return image
    image = np.nan_to_num(image.astype(np.float64))
    low, high = min(image.min(), 0), max(image.max(), 1)
    return np.rint((image - low) / (high - low) * 255).astype(np.uint8)
