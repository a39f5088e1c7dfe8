"""`check-data --sheet`: a picture of examples as a model gets them, with their targets."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.assembly import loading
from launcher.assembly.request import Request
from launcher.callbacks.pictures import Cell, captioned_grid, coloured, short_name
from launcher.config.schema import Config
from launcher.config.trees import merge
from launcher.core import console
from launcher.core.arrays import generator
from launcher.core.errors import InputError
from launcher.dataflows.boxes import BoxExamples
from launcher.dataflows.datasets.sources.box_sources import BoxSource
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import DatasetSplits, Purpose, evenly_spaced
from launcher.dataflows.examples import LABEL, MASK, Examples, Objects
from launcher.dataflows.formats.images import encode_png, skip_unreadable
from launcher.inference.mistakes import in_words
from launcher.inference.outputs import Outputs
from launcher.models import registry
from launcher.models.base.box_experiment import BoxExperiment
from launcher.models.base.capabilities import Illustrator
from launcher.models.base.context import Context, DatasetInfo
from launcher.models.base.experiment import Experiment

_SHOWN, _SIDE = 14, 200  # examples of each split, and their size in pixels
_SHOWN_WITH_BOXES, _SIDE_WITH_BOXES = 8, 370


def write_sheet(path: Path, name: str | None, request: Request, data: DatasetSplits) -> None:
    """Draw examples from an experiment's dataflows: augmented for training, plain for validation.

    Args:
        path: The PNG file to write.
        name: The experiment. None chooses one that fits the data.
        request: Its config, and the weights that a run would start from.
        data: The data, as `check-data` opened it.
    """
    first = data.splits[0]
    source = first.image_source
    objects = source.everything if isinstance(source, BoxSource) else None
    usual = registry.usual_for(
        has_keypoints=objects is not None and objects.keypoints is not None,
        has_boxes=objects is not None,
        has_masks=_mostly_has_masks(objects) if objects else isinstance(source, AnnotatedSource),
        has_labels=first.labels is not None,
        is_loaded=bool(request.load),
    )
    name = registry.canonical(name or usual)
    experiment = registry.find(name)
    weights = loading.convert_weights(name, experiment, request.load) if request.load else None
    implied = loading.network_config_of(weights, experiment) if weights else {}
    config = loading.configure_over(experiment, implied, request.layers)

    def with_recipe(info: DatasetInfo) -> Config:
        recipe = loading.recipe_for(experiment, config, info, weights, request)
        return loading.configure_over(experiment, merge(implied, recipe), request.layers)

    given = None if isinstance(request.config, Mapping) else request.config
    outputs = Outputs("--sheet", [given], config.dataset.paths)
    outputs.check(path, (".png",))
    purpose = Purpose.VALIDATE if data.train is None else Purpose.TRAIN
    if experiment.dependencies_of(config):
        raise InputError(
            f"--experiment {name}: trains on another model's outputs. Draw that one's."
        )
    with console.quietly():
        model = loading.build_model(experiment, config, Context(), purpose, False, with_recipe)
    side = _SIDE_WITH_BOXES if isinstance(model, BoxExperiment) else _SIDE
    legend = model.legend() if isinstance(model, Illustrator) else ()
    outputs.write(path, encode_png(captioned_grid(list(_cells(model)), side, legend)))
    console.log.info("Drew %s", path)


def _mostly_has_masks(objects: Objects) -> bool:
    masks = () if objects.masks is None else objects.masks
    return 2 * sum(bool(mask.content()) for mask in masks) > len(objects.labels)


def _cells(model: Experiment) -> Iterator[Cell]:
    for split, examples in (("train", model.dataflow(True)), ("val", model.dataflow(False))):
        if examples is None:
            continue
        if not (isinstance(examples, Examples) and examples.target_type):
            raise InputError(
                f"--experiment: {type(model).__name__} has no images that can be drawn."
            )
        count = _SHOWN if examples.target_type is LABEL else _SHOWN_WITH_BOXES
        draw = functools.partial(_cell, model, examples, split)
        yield from skip_unreadable(draw, evenly_spaced(len(examples), count))


def _cell(model: Experiment, examples: Examples, split: str, index: int) -> Cell:
    load: Any = examples.scene if isinstance(examples, BoxExamples) else examples.load
    image, target, *_ = load(index, generator("sheet", index))
    caption = f"{short_name(examples.name(index))}\n{split}, {image.shape[1]}x{image.shape[0]}"
    if examples.target_type is MASK:
        return Cell([image, coloured(target)], caption)
    if isinstance(model, BoxExperiment):
        return Cell([model.with_truth(image, target, has_captions=False)], caption)
    return Cell([image], f"{caption}\n{in_words(model, target) if model.class_names else ''}")
