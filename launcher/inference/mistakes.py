"""The picture of a model's worst validation examples, with the truth and the prediction."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special
from tensorpack import Inferencer

from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.pictures import Cell, captioned_grid, short_name
from launcher.core.arrays import Array, Weights
from launcher.core.console import log
from launcher.core.errors import Stopped
from launcher.dataflows.datasets.wnids import english_names
from launcher.inference.evaluator import Evaluator
from launcher.models.base.capabilities import Illustrator
from launcher.models.base.experiment import Experiment
from launcher.models.base.image_experiment import ImageExperiment
from launcher.models.base.source import is_built_in
from launcher.models.base.tower import current_tower, keyed_by_example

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
        columns |= metric.example_values() if isinstance(metric, Metric) else {}
    ranked = {name: columns[name] for name in model.worst_by(columns)}
    if not ranked or any(values.shape != (loader.size,) for values in ranked.values()):
        return None
    sign = -1 if list(ranked) == [model.best_metric] and model.best_mode == "max" else 1
    badness = sign * np.sum(list(ranked.values()), axis=0, dtype=float)
    order = np.argsort(-np.nan_to_num(badness, nan=sign * np.inf), kind="stable")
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


def drawing_in_training(
    model: Experiment, loader: Evaluator, metrics: Sequence[Inferencer]
) -> Callable[[Weights], Array | None]:
    """Return `draw_mistakes` for a run, which no picture of a user's model may end."""
    has_failed = False

    def draw(weights: Weights) -> Array | None:
        nonlocal has_failed
        count = model.config.trainer.num_examples_to_generate
        try:
            return draw_mistakes(model, weights, loader, metrics, count)
        except Exception as error:
            if is_built_in(type(model)) or isinstance(error, Stopped):
                raise
            log.debug("%s", error, exc_info=error)
            if not has_failed:
                log.warning("The model's mistakes cannot be drawn. The run's log says why.")
            has_failed = True
            return None

    return draw


def in_words(model: Experiment, target: Array) -> str:
    """Return an image's class, its several labels, its numbers or its text."""
    names, values = english_names(tuple(model.class_names)), np.atleast_1d(target).tolist()
    if target.dtype.kind in "iu" and not target.ndim:
        return names[values[0]] if 0 <= values[0] < len(names) else str(values[0])
    if target.dtype == np.uint8 and len(values) == len(names):
        return ", ".join(itertools.compress(names, values)) or "(none)"
    if target.dtype.kind in "fiub":
        return ", ".join(f"{value:g}" for value in values)
    return " ".join(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values)


def _cells(
    model: Experiment, weights: Weights, loader: Evaluator, indices: list[int]
) -> Iterator[Cell]:
    signature = model.get_input_signature()
    has_own_serve = isinstance(model, ImageExperiment) and type(model).serve is not Experiment.serve
    serves_images = has_own_serve and model.served_inputs() == list(signature[:1])

    def outputs(*inputs: tf.Tensor) -> Mapping[str, tf.Tensor]:
        found = model.serve(inputs[0]) if serves_images else model.outputs(None, *inputs)
        return keyed_by_example(found, current_tower(), strict=False)

    with contextlib.closing(model.predictor(outputs, weights, signature)) as network:
        for numbers, batch in loader.picked(indices):
            ((_, found),) = network.map([(numbers, batch)])
            by_example = {name: x for name, x in found.items() if np.shape(x)[:1] == numbers.shape}
            for row in range(len(numbers)):
                image, *targets = (np.asarray(column[row]) for column in batch)
                own = {name: rows[row : row + 1] for name, rows in by_example.items()}
                yield _cell(model, image, targets, own)


def _cell(model: Any, image: Array, targets: list[Array], outputs: dict[str, Array]) -> Cell:
    """Put an image beside the image that the model makes of it, or else above its classes."""
    if made := [rows[0] for rows in outputs.values() if _is_like(image, rows.shape[1:])]:
        wanted = [target for target in targets if _is_like(image, target.shape)]
        return Cell([_as_pixels(np.atleast_3d(x)) for x in (image, *wanted[:1], made[0])], "")
    lines = [f"true: {in_words(model, target)}" for target in targets[:1] if target.ndim < 2]
    scores = outputs.get("probabilities", outputs.get("logits"))
    if hasattr(model, "task_head"):
        lines.append(f"predicted: {model.task_head.table(outputs)[2][0]}")
    elif scores is not None and scores.ndim == 2 and targets and _is_a_class(targets[0]):
        shares = scores[0]
        if "probabilities" not in outputs:
            shares = special.softmax(shares) if len(shares) > 1 else special.expit(shares)
        shares = shares if len(shares) > 1 else np.array([1 - shares[0], shares[0]])
        lines.append(
            f"predicted: {in_words(model, np.array(shares.argmax()))} ({shares.max():.3f})"
        )
    return Cell([_as_pixels(image)], "\n".join(lines))


def _is_a_class(target: Array) -> bool:
    return target.ndim == 0 and target.dtype.kind in "iu"


def _is_like(image: Array, shape: tuple[int, ...]) -> bool:
    return shape in (image.shape[:2], (*image.shape[:2], 1), (*image.shape[:2], 3), image.shape)


def _as_pixels(image: Array) -> Array:
    """Return uint8 pixels. Values of 0 to 1 are scaled as that, and others by their own range."""
    if image.dtype == np.uint8:
        return image
    image = np.nan_to_num(image.astype(np.float64))
    low, high = min(image.min(), 0), max(image.max(), 1)
    return np.rint((image - low) / (high - low) * 255).astype(np.uint8)
