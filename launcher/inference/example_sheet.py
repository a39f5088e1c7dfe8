"""`check-data --sheet`: a picture of examples as a model gets them, with their targets."""

import io
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from launcher.assembly import loading
from launcher.assembly.request import Request
from launcher.callbacks.pictures import coloured, with_boxes
from launcher.core import console
from launcher.core.arrays import Array, generator, viewable
from launcher.core.errors import InputError
from launcher.dataflows.datasets.sources.box_sources import BoxSource
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import DatasetSplits, Purpose, evenly_spaced
from launcher.dataflows.datasets.wnids import english_names
from launcher.dataflows.examples import BOXES, MASK, PLAIN, Example, Examples
from launcher.dataflows.formats.images import skip_unreadable
from launcher.inference.outputs import Outputs
from launcher.models import registry
from launcher.models.base.context import Context
from launcher.models.base.experiment import Experiment
from launcher.models.base.mask_experiment import MaskExperiment

_COLUMNS, _ROWS_A_SPLIT = 8, 2
_INCHES = 1.6  # of a cell
_LONGEST_SIDE = 512  # larger images are shown by every nth pixel
_MOST_IN_LEGEND = 40


def write_sheet(path: Path, name: str | None, request: Request, data: DatasetSplits) -> None:
    """Draw examples from an experiment's dataflows: augmented for training, plain for validation.

    Args:
        path: The PNG file to write.
        name: The experiment. None chooses one that fits the data.
        request: Its config.
        data: The data, as `check-data` opened it.
    """
    first = data.splits[0]
    usual = registry.usual_for(
        has_boxes=isinstance(first.image_source, BoxSource),
        has_masks=isinstance(first.image_source, AnnotatedSource),
        has_labels=first.labels is not None,
    )
    experiment = registry.find(registry.canonical(name or usual))
    config = loading.configure(experiment, request.layers)
    given = None if isinstance(request.config, Mapping) else request.config
    outputs = Outputs("--sheet", [given], [config.dataset.path])
    outputs.check(path, (".png",))
    purpose = Purpose.VALIDATE if data.train is None else Purpose.TRAIN
    if experiment.dependencies_of(config):
        raise InputError(
            f"--experiment {name}: trains on another model's outputs. Draw that one's."
        )
    with console.quietly():
        model = loading.build_model(experiment, config, Context(), purpose)
    figure, file = _figure(model), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # of glyphs that the font lacks
        figure.savefig(file, format="png")
    outputs.write(path, file.getvalue())
    console.log.info("Drew %s", path)


def _figure(model: Experiment) -> Figure:
    flows = {"train": model.dataflow(True), "val": model.dataflow(False)}
    rows: list[list[tuple[Array, str]]] = []
    target, columns = None, _COLUMNS
    for split, examples in flows.items():
        if examples is not None and not (isinstance(examples, Examples) and examples.target_type):
            raise InputError(
                f"--experiment: {type(model).__name__} has no images that can be drawn."
            )
        if examples is not None:
            target, cells = examples.target_type, list(_cells(model, examples, split))
            columns = _COLUMNS // 2 if target is BOXES else _COLUMNS  # Boxes need the room.
            rows += [cells[start : start + columns] for start in range(0, len(cells), columns)]
    size = (_COLUMNS * _INCHES, (len(rows) * (_COLUMNS / columns + 0.25) + 0.4) * _INCHES)
    figure = Figure(size, dpi=110, layout="constrained")
    for row, axes in zip(rows, figure.subplots(len(rows), columns, squeeze=False)):
        for axis in axes:
            axis.set_axis_off()
        for (pixels, title), axis in zip(row, axes):
            step = -(-max(pixels.shape[:2]) // _LONGEST_SIDE)
            shown = viewable(pixels[::step, ::step])
            axis.imshow(np.broadcast_to(shown, (*shown.shape[:2], 3)), interpolation="nearest")
            axis.set_title(title, fontsize=8, parse_math=False)
    if target in (MASK, BOXES) and not (isinstance(model, MaskExperiment) and model.on_instances):
        _add_legend(figure, model.class_names[:_MOST_IN_LEGEND], first=int(target is BOXES))
    return figure


def _cells(model: Experiment, examples: Examples, split: str) -> Iterator[tuple[Array, str]]:
    has_masks, has_boxes = (examples.target_type is target for target in (MASK, BOXES))

    def load(index: int) -> tuple[str, Example]:
        name = examples.name(index)
        short = name if len(name) < 20 else f"...{name[-17:]}"
        return f"{split}: {short}", examples.load(index, generator("sheet", index))

    count = _COLUMNS * _ROWS_A_SPLIT // (2 if has_masks or has_boxes else 1)
    for title, (image, target, *rest) in skip_unreadable(load, evenly_spaced(len(examples), count)):
        if has_masks:
            yield from ((image, title), (coloured(target), "its mask"))
        elif has_boxes:
            labels, kinds = rest[:2]
            shown = np.where(kinds == PLAIN, labels, -1)[labels >= 0]
            yield with_boxes(image, target[labels >= 0], shown, enlarge=True), title
        else:
            yield image, f"{title}\n{_in_words(model, target)[:26]}"


def _in_words(model: Experiment, target: Array) -> str:
    names = english_names(tuple(model.class_names))
    if not names:
        return ""
    if target.dtype.kind == "f":
        return ", ".join(f"{value:g}" for value in target)
    labels = np.flatnonzero(target) if target.ndim else [int(target)]
    return ", ".join(names[label] for label in labels) or "(none)"


def _add_legend(figure: Figure, names: tuple[str, ...], first: int) -> None:
    colours = coloured(np.array([*range(first, first + len(names)), -1])) / 255
    patches = [Patch(facecolor=tuple(colour), edgecolor="grey") for colour in colours]
    labels = [f" {name}" for name in (*names, "(ignored)")]  # a label with _ first is left out
    legend = figure.legend(patches, labels, loc="outside lower center", ncols=10, fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
