"""Turns the `dataset` section of a config into the splits that a run uses."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from launcher.config.schema import DatasetSettings
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.core.objects import OBJECTS
from launcher.dataflows import questions
from launcher.dataflows.datasets import builtin, checksums, labels, record, wnids
from launcher.dataflows.datasets.joining import join
from launcher.dataflows.datasets.opening import open_dataset
from launcher.dataflows.datasets.record import DataRecord, Selection
from launcher.dataflows.datasets.sides import TESTS, TRAINS, VALIDATES, divide
from launcher.dataflows.datasets.sources.box_sources import faults_of
from launcher.dataflows.datasets.sources.conversions import objects_behind
from launcher.dataflows.datasets.split_names import SPLITS
from launcher.dataflows.datasets.splits import DatasetSplits, Purpose, Subset, limited
from launcher.dataflows.examples import LABEL, Boxes, TargetType

# The keys that say how to read the data and how to split it, beside dataset.name and dataset.path.
READING_KEYS = (
    *("format", "file_column", "label_column", "split_column", "group_column", "folds", "fold"),
    *("pixel_range", "bands", "tiff_pages", "watch_test", "prevent_leaks", "missing_labels"),
    *("class_folders", "accept_missing"),
)
_SIDES = (TRAINS, VALIDATES, TESTS)


@dataclasses.dataclass(frozen=True)
class RunData:
    """What a run knows about the data that is to be opened.

    Attributes:
        record: Its list of examples. None for a new run, and for one that has lost or lacks it.
        is_started: Whether the run has trained already.
        accepts_changes: Whether examples that differ from the record are taken as they are now.
        is_fake: Whether no example will be loaded, so that none needs to be read.
    """

    record: DataRecord | None = None
    is_started: bool = False
    accepts_changes: bool = False
    is_fake: bool = False

    def has_settled_questions(self, purpose: Purpose) -> bool:
        """Return whether the run has worked with this very data, and so keeps its reading."""
        takes_new = self.record and self.accepts_changes and purpose is Purpose.TRAIN
        return self.is_started and not takes_new and purpose is not Purpose.EVAL_EXTERNAL


class OtherData(InputError):
    """The data that is to be evaluated is not the run's own."""


def load_dataset(
    dataset: DatasetSettings,
    target: TargetType,
    purpose: Purpose,
    instances: bool = False,
    class_order: Sequence[str] = (),
    run: RunData = RunData(),
) -> DatasetSplits:
    """Return the splits that `purpose` needs, cut to dataset.limit_train and dataset.limit_val.

    Args:
        dataset: The config's `dataset` section.
        target: What each image must come with.
        purpose: Decides which splits are needed, and whether validation data is held out.
        instances: True for masks of instances, where the data also has masks of classes.
        class_order: The classes as a run has stored them. Numbered classes keep that order.
        run: What the run knows about its data.

    Raises:
        OtherData: A run's split is to be evaluated, but the images are not those of its record.
    """
    known = run.record if dataset.path and not run.is_fake else None
    OBJECTS.scans |= known.scans if known else {}
    if purpose is Purpose.EVAL_EXTERNAL:
        dataset = dataset.replace(folds=None, fold=None, group_column=None)
    with_train = _needs_train(dataset, purpose, known)
    whole = whole_dataset(dataset, target, with_train, instances, purpose is Purpose.EVAL_EXTERNAL)
    data = _in_order(whole, class_order)
    _check_ilsvrc12(data, purpose)
    if data.unused:
        lines = [f"{path}: {reason}" for path, reason in data.unused.items()]
        log.warning("These are not used:%s", listing(lines, 8))
    if purpose is Purpose.EVAL_EXTERNAL:
        data = _external(data, dataset, known)
    else:
        data = _for_purpose(_divided(data, dataset, purpose, run, known), dataset, purpose)
    for fault, places in faults_of(objects_behind(data)).items():
        log.warning("%s %s:%s", f"{len(places):,}", fault, listing(places, 5))
    return data


def whole_dataset(
    dataset: DatasetSettings,
    target: TargetType,
    with_train: bool = True,
    instances: bool = False,
    is_external: bool = False,
) -> DatasetSplits:
    """Return the data that the config names, with nothing held out and no limit.

    If it `is_external`, joined data sets each give the split that they would be evaluated on alone.
    """
    if dataset.format and not dataset.path:
        raise InputError(
            f"dataset.format: is {dataset.format}, but built-in data has no format. Give a path "
            "with --data, or set dataset.format=null."
        )
    if target is not LABEL and (dataset.name or "synthetic") != "synthetic":
        raise InputError(
            f"dataset.name: {dataset.name} has no {target.plural}. Use synthetic, or give a folder "
            "with --data."
        )
    if target is not LABEL and dataset.task:
        raise InputError(f"dataset.task is for labels, and not for {target.plural}. Leave it out.")
    if dataset.more_paths:
        if len({path.resolve() for path in dataset.paths}) < len(dataset.paths):
            raise InputError("--data names the same data twice. Leave one out.")
        sets = {
            path: whole_dataset(
                dataset.replace(path=path, more_paths=()), target, with_train, instances
            )
            for path in dataset.paths
        }
        for path in sets if is_external else ():
            sets[path] = _external(sets[path], dataset.replace(limit_val=None), None)
        return join(sets, dataset, instances)
    if dataset.path:
        data = open_dataset(dataset.path, target, dataset, with_train, instances)
    elif target is LABEL:
        data = builtin.open_builtin(dataset.name or "photos")
    elif isinstance(target, Boxes):
        data = builtin.synthetic_objects(target)
    else:
        data = builtin.synthetic_shapes()
    if dataset.task and dataset.task != data.task:
        source = str(dataset.path or data.layout)
        return labels.with_task(data, dataset.task, dataset.label_separator, source)
    return data


def _in_order(data: DatasetSplits, order: Sequence[str]) -> DatasetSplits:
    """Relabel numbered classes before a share is held out, as that depends on their order."""
    columns = [split.labels for split in data.by_name.values() if split.labels is not None]
    is_numbered = all(name.isdecimal() for name in (*order, *data.class_names))
    if not (order and columns and is_numbered and data.task == "single-label"):
        return data
    names = data.class_names + data.test_only_classes
    used = [names[label] for label in np.unique(np.concatenate(columns))]
    are_same = {name.lstrip("0") for name in used} == {name.lstrip("0") for name in order}
    return data.relabelled(order) if are_same else data


def _check_ilsvrc12(data: DatasetSplits, purpose: Purpose) -> None:
    """Say so if ILSVRC12's published validation split is not whole. Other data may be only that."""
    val = data.val or (data.test or data.train if purpose is Purpose.EVAL_EXTERNAL else None)
    if val and len(val) != wnids.VALIDATION_IMAGES and data.class_names == wnids.all_wnids():
        log.warning("Found %s validation images; ILSVRC12 has 50,000.", f"{len(val):,}")


def _needs_train(dataset: DatasetSettings, purpose: Purpose, known: DataRecord | None) -> bool:
    if purpose is Purpose.EVAL_EXTERNAL:
        return False
    if known and known.holds_out:
        return True
    wants_folds = dataset.folds is not None or dataset.fold is not None
    return wants_folds or purpose in (Purpose.TRAIN, Purpose.EVAL_TRAIN)


def _external(
    data: DatasetSplits, dataset: DatasetSettings, known: DataRecord | None
) -> DatasetSplits:
    """Return other data's validation split, or else its test split, or else all of it."""
    data = data.with_validation()
    _check_test_labels(data)
    val = _limited(data.val or data.train, dataset.limit_val)
    assert val is not None
    if known and (trained := _trained_among(val, known)):
        log.warning("%s", trained)
    return dataclasses.replace(data, train=None, val=val, test=None)


def _check_test_labels(data: DatasetSplits) -> None:
    """Ask before a test split is scored that has one label throughout, as a competition's has."""
    labels = data.test.labels if data.test and data.validates_on_test else None
    if labels is None or data.task != "single-label" or not 1 < len(data.class_names) < len(labels):
        return
    if (labels == labels[0]).all():
        questions.ask(
            f"Every test image has the label {data.class_names[labels[0]]}, like a placeholder. "
            "If that is their true label, give them as validation data."
        )


def _trained_among(split: Subset, known: DataRecord) -> str:
    """Return a sentence about the images that the run has trained on, if there are any."""
    seen = np.isin(checksums.of_images(split, known.by_md5), known.images_on(TRAINS))
    if not seen.any():
        return ""
    return (
        f"The run has {seen.sum():,} of these {len(split):,} images in its training split, "
        f"such as {split.name(int(seen.argmax()))}."
    )


def _divided(
    data: DatasetSplits,
    dataset: DatasetSettings,
    purpose: Purpose,
    run: RunData,
    known: DataRecord | None,
) -> DatasetSplits:
    """Return the run's own training, validation and test splits."""
    is_training = purpose is Purpose.TRAIN
    if not dataset.path or run.is_fake or not (is_training or known):
        return _without_record(data, dataset, is_read=bool(dataset.path) and not run.is_fake)
    is_split_alike = known is not None and known.keys == record.splitting_keys(dataset)
    if known and is_split_alike and not (is_training and run.accepts_changes):
        alike = record.with_recorded_classes(data, known)
        if not is_training:
            return _to_evaluate(alike, known, dataset, purpose, run)
        found = record.find(known, alike, _SIDES)
        selections = found.selections.values()
        if not any(found.missing.values()) and all(s.seems_unchanged(alike) for s in selections):
            if found.new:
                log.info(
                    "The run keeps its own examples, and leaves out %s new ones. "
                    "--allow-changes takes them in.",
                    f"{found.new:,}",
                )
            return _recorded(alike, known, found.selections, dataset)
    if known and not is_training:  # The keys ask for other examples, of what must be its own data.
        _to_evaluate(record.with_recorded_classes(data, known), known, dataset, purpose, run)
    if known and set(data.class_names) == set(known.classes[0]):
        data = record.with_recorded_classes(data, known)
    made, changes = record.make(data, dataset, known)
    data = dataclasses.replace(data, changes=tuple(changes))
    return _recorded(data, made, record.find(made, data, _SIDES).selections, dataset)


def _without_record(data: DatasetSplits, dataset: DatasetSettings, is_read: bool) -> DatasetSplits:
    splits, wants_copies = data.by_name, is_read and dataset.prevent_leaks and data.train
    compared = splits if wants_copies else {}
    by_md5 = checksums.are_listed(compared.values())
    images = {name: checksums.of_images(split, by_md5) for name, split in compared.items()}
    sides, note = divide(data, dataset, images)
    by_side = {
        side: split.take(indices)
        for name, split in splits.items()
        for side in _SIDES
        if len(indices := np.flatnonzero(sides[name] == side))
    }
    return _with_sides(dataclasses.replace(data, split_note=note), by_side, dataset)


def _to_evaluate(
    data: DatasetSplits,
    known: DataRecord,
    dataset: DatasetSettings,
    purpose: Purpose,
    run: RunData,
) -> DatasetSplits:
    """Return the recorded examples that `purpose` scores. They are read now to name any edit."""
    side = {Purpose.EVAL_TRAIN: TRAINS, Purpose.TEST: TESTS}.get(purpose, VALIDATES)
    if side == VALIDATES and dataset.watch_test and not known.has(VALIDATES):
        side = TESTS
    if not known.has(side):
        if side == TESTS and data.test and (trained := _trained_among(data.test, known)):
            raise InputError(f"{trained} Remove them from the test split, which came after it.")
        return dataclasses.replace(data, train=None, val=None)
    found = record.find(known, data, [side])
    selection = found.selections.get(side)
    if run.accepts_changes and not (selection and selection.share_of_same_images() >= 0.5):
        raise OtherData(f"{dataset.path}: does not have the run's examples.")
    is_read = side != TRAINS or run.accepts_changes  # Few callers need all training images.
    edited = []
    if selection and (is_read or not selection.seems_unchanged(data)):
        edited = selection.edited(data)
    lines = record.named("edited files", edited) + record.named(
        "missing files", found.missing[side]
    )
    if lines and not run.accepts_changes:
        raise InputError(
            f"The run's {SPLITS[side]} examples have changed:{listing(lines)}\nRestore them or, to "
            f"score them as they are now, add --data {dataset.path}"
        )
    if lines:
        log.warning("The run's %s examples have changed:%s", SPLITS[side], listing(lines))
    if found.new:
        log.info("%s examples that came after the run's start are left out.", f"{found.new:,}")
    return _recorded(data, known, found.selections, dataset, is_verified=not lines)


def _recorded(
    data: DatasetSplits,
    known: DataRecord,
    selections: Mapping[int, Selection],
    dataset: DatasetSettings,
    is_verified: bool = True,
) -> DatasetSplits:
    """Return the selected examples, without the classes that only other files have."""
    by_side = {
        side: each.verified() if is_verified else each.split for side, each in selections.items()
    }
    data = dataclasses.replace(data, record=known, split_note=known.note)
    classes, test_only = map(tuple, known.classes)
    if (
        is_verified
        and classes
        and (data.class_names + data.test_only_classes)[: len(classes)] == classes
    ):
        data = dataclasses.replace(data, class_names=classes, test_only_classes=test_only)
        for side, split in by_side.items():
            if data.task == "multi-label" and split.labels is not None:
                width = len(classes + test_only * (side == TESTS))
                by_side[side] = dataclasses.replace(split, labels=split.labels[:, :width])
    return _with_sides(data, by_side, dataset)


def _with_sides(
    data: DatasetSplits, by_side: Mapping[int, Subset], dataset: DatasetSettings
) -> DatasetSplits:
    train, val, test = map(by_side.get, _SIDES)
    data = dataclasses.replace(data, train=train, val=val, test=test)
    return data.with_validation() if dataset.watch_test else data


def _for_purpose(data: DatasetSplits, dataset: DatasetSettings, purpose: Purpose) -> DatasetSplits:
    source = dataset.path or data.layout
    if data.train is None and purpose in (Purpose.TRAIN, Purpose.EVAL_TRAIN):
        raise InputError(
            f"{source}: has validation data only. Add a training split or, to train on those "
            "images, give their own folder with --data."
        )
    train, val = _limited(data.train, dataset.limit_train), data.val
    if purpose is Purpose.TRAIN:
        _check_test_labels(data)
        val = _limited(val, dataset.limit_val)
        return dataclasses.replace(
            data, train=train, val=val, test=val if data.test is data.val else data.test
        )
    if purpose is Purpose.TEST:
        if data.test is None:
            raise InputError(
                f"--split test: {source} has no test split with labels. Use train or val."
            )
        data = dataclasses.replace(data, val=None).with_validation()
        with questions.settled(False):
            _check_test_labels(data)
    elif purpose is Purpose.VALIDATE and data.train is None and not data.record:
        data = data.with_validation()
    val = train if purpose is Purpose.EVAL_TRAIN else data.val
    if val is None:
        raise InputError(
            f"{source}: has no validation split, and dataset.train_val_split holds nothing out."
        )
    is_watched = purpose is Purpose.VALIDATE and data.validates_on_test
    val = _limited(val, dataset.limit_val)
    return dataclasses.replace(data, train=None, val=val, test=val if is_watched else None)


def _limited(split: Subset | None, limit: int | None) -> Subset | None:
    return None if split is None else split.take(limited(len(split), limit))
