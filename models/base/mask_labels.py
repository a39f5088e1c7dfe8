"""What the values in a data set's masks mean to `segmentation`: which classes, and what to ignore.

These are pure functions of the config and of the values that the masks were found to hold.
"""

from typing import Any

from launcher.config.schema import Config
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.masks.ignoring import look_like_shades_of_grey, marks_ignored_pixels
from launcher.models.base.context import DatasetInfo
from launcher.models.base.dataset_experiment import with_defaults

MOST_CLASSES = 4096

_WHITE = 255
_MANY_CLASSES = 32


def fill_use_ignore_label(config: Any, info: DatasetInfo) -> Config:
    """Return the config with dataset.use_ignore_label, if the masks show what it should be.

    That key is for the targets foreground and contours. Class masks always follow
    model.ignore_label.
    """
    label, white_is_foreground = config.model.ignore_label, config.dataset.white_is_foreground
    if config.model.target == "classes" or label is None:
        return config
    if label == _WHITE and white_is_foreground is not None:
        found: bool | None = not white_is_foreground
    elif label == info.splits.splits[0].image_source.void:
        found = True
    else:
        found = marks_ignored_pixels(label, list(info.masks))
    if found is None:
        return config
    config = with_defaults(config, "dataset", use_ignore_label=found)
    used = config.dataset.use_ignore_label
    if found == used:
        meaning = "is ignored" if used else "marks objects"
        log.info("%d in these masks %s (dataset.use_ignore_label).", label, meaning)
    else:
        log.warning(
            "%d in these masks seems to mark %s, but dataset.use_ignore_label is %s. Set it to %s "
            "if that is so.",
            label,
            "pixels to ignore" if found else "objects",
            str(used).lower(),
            str(found).lower(),
        )
    return config


def fill_classes(config: Any, info: DatasetInfo) -> Config:
    """Return the config with model.num_labels and, for class masks, dataset.white_is_foreground.

    Raises:
        InputError: A mask does not fit the config, or its meaning cannot be told.
    """
    is_contours = config.model.target == "contours"
    if not (is_contours or has_only_foreground(config, info, _have_types(info))):
        config = _fill_white_is_foreground(config, info)
    names = fixed_classes(config, info)
    if not names:
        return _fill_num_labels(config, info)
    if config.dataset.first_label:
        raise InputError("dataset.first_label is for masks of classes. Leave it out.")
    config = with_defaults(config, "model", num_labels=len(names))
    if config.model.num_labels != len(names):
        reason = "model.target contours" if is_contours else "masks of foreground and background"
        raise InputError(
            f"model.num_labels is {config.model.num_labels}, but {reason} make {len(names)} "
            "classes. Leave it out."
        )
    return config


def fixed_classes(config: Any, info: DatasetInfo) -> tuple[str, ...]:
    """Return the classes that the target implies, or () if the masks' values are the classes."""
    if config.model.target == "contours":
        return ("background", "interior", "contour")
    if has_only_foreground(config, info, _have_types(info)) or config.dataset.white_is_foreground:
        return ("background", "foreground")
    return ()


def has_only_foreground(config: Any, info: DatasetInfo, has_types: bool) -> bool:
    """Return whether all of a mask's objects are one class: by choice, or for want of types."""
    holds_instances = info.splits.splits[0].image_source.holds_instances
    return config.model.target == "foreground" or (holds_instances and not has_types)


def check_labels(config: Any, where: str, labels: list[int]) -> None:
    """Raise `InputError` if the mask at `where` has a label that is neither a class nor ignored."""
    count, ignored = config.model.num_labels, config.model.ignore_label
    first = config.dataset.first_label or 0
    wrong = [label for label in labels if not 0 <= label - first < count and label != ignored]
    if wrong and wrong[0] < first:
        raise InputError(f"{where}: has the label 0, but dataset.first_label is 1. Set it to 0.")
    if wrong:
        raise InputError(
            f"{where}: has the label {wrong[0]}, but model.num_labels is {count} and "
            f"model.ignore_label is {ignored}. Fix the mask, or change one of them."
        )


def _have_types(info: DatasetInfo) -> bool:
    return all(mask.types is not None for mask in info.masks)


def _fill_white_is_foreground(config: Any, info: DatasetInfo) -> Config:
    masks = info.masks
    values = {value for mask in masks for value in mask.values}
    if config.dataset.white_is_foreground is None and values == {0, 1, _WHITE}:
        with_one = {mask.where for mask in masks if 1 in mask.values}
        with_white = {mask.where for mask in masks if _WHITE in mask.values}
        if not with_one & with_white:
            raise InputError(
                f"{min(with_white)} holds 0 and 255, but {min(with_one)} holds 0 and 1. Set "
                "dataset.white_is_foreground: true if both mark the foreground, false if 255 is "
                "to be ignored."
            )
    is_black_and_white = _WHITE in values and values <= {0, _WHITE}
    config = with_defaults(config, "dataset", white_is_foreground=is_black_and_white)
    if config.dataset.white_is_foreground and not values <= {0, 1, _WHITE}:
        where = next(mask.where for mask in masks if not set(mask.values) <= {0, 1, _WHITE})
        raise InputError(
            f"{where}: should hold only 0 and 255, as dataset.white_is_foreground says."
        )
    return config


def _fill_num_labels(config: Any, info: DatasetInfo) -> Config:
    masks = info.masks
    labels = [(mask.where, mask.values if mask.types is None else mask.types) for mask in masks]
    used = {value for _, values in labels for value in values}
    highest = max(used - {config.model.ignore_label}, default=0)
    named = len(config.dataset.class_names or info.splits.class_names)
    counts_from_1 = {1, 2} <= used and 0 not in used and not config.dataset.colours
    has_no_room_for_0 = (named or config.model.num_labels) in (0, None, highest)
    is_open = info.purpose is Purpose.TRAIN and config.dataset.first_label is None
    if is_open and counts_from_1 and has_no_room_for_0:
        log.info("No mask holds 0, so the classes count from 1 (dataset.first_label).")
        config = with_defaults(config, "dataset", first_label=1)
    if not (named or config.model.num_labels):
        if config.model.ignore_label == _WHITE and look_like_shades_of_grey(used):
            where = next(where for where, values in labels if highest in values)
            raise InputError(
                f"{where}: has the value {highest}, and the masks also have 255. If those are "
                "shades of grey, list them in dataset.colours or save the masks with labels. If "
                "they are labels, set model.num_labels."
            )
        if highest >= _MANY_CLASSES:
            log.warning(
                "The masks give %d classes. If their values number instances, set model.target to "
                "foreground or contours. If not, say so with model.num_labels.",
                highest + 1,
            )
    count = named or min(max(highest + 1 - (config.dataset.first_label or 0), 2), MOST_CLASSES)
    config = with_defaults(config, "model", num_labels=count)
    for where, values in labels:
        check_labels(config, where, values)
    return config
