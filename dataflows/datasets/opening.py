"""Opens a path in the format that fits it, with all the splits that it publishes."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from launcher.config.schema import DatasetSettings, MaskDataset
from launcher.core.errors import InputError, listing
from launcher.dataflows.datasets import imagenet_labels, registry
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.files.survey import survey
from launcher.dataflows.datasets.finishing import finished
from launcher.dataflows.datasets.format import DatasetFormat, Location, NothingFound
from launcher.dataflows.datasets.locating import has_masks, locate
from launcher.dataflows.datasets.mask_formats import (
    images_and_masks,
    parquet,
    pascal_voc,
)
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.sources.mask_sources import PairedFiles
from launcher.dataflows.datasets.sources.mask_values import infer_mask_values
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.datasets.splitting import names
from launcher.dataflows.formats.masks import Colours, MaskValues
from launcher.dataflows.targets import LABEL, MASK


@walk.remembering()
def open_path(
    path: Path, with_train: bool, dataset: DatasetSettings | None = None
) -> DatasetSplits:
    """Open images that have labels, numbers or neither.

    Args:
        path: The data's file or folder.
        with_train: False if a training split beside a validation split need not be listed.
        dataset: The config's `dataset` section, of which the path is not looked at.

    Returns:
        The splits as they are published, with nothing held out.
    """
    dataset = dataset or DatasetSettings()
    formats = registry.candidates(LABEL, dataset.format, dataset.reader_version)
    if not path.exists():
        raise InputError(
            f"dataset.path: {path} does not exist. Give the data's folder or file with --data."
        )
    location = locate(imagenet_labels.skip_kaggle_folders(path), dataset, with_train=with_train)
    try:
        found = next((entry for entry in formats if entry.detect(location)), None)
        if not found:
            raise _nothing_fits(location, formats, "is in no format that is read")
        is_guess = found.name == "folders" and location.guessing and dataset.reader_version > 1
        if is_guess and has_masks(location.path, beside_images=False):
            raise InputError(
                f"{path}: holds images with masks. Give their images/ folder, or use segmentation."
            )
        data = dataclasses.replace(found.open(location), format=found.name)
    except NothingFound as error:
        raise InputError(f"{error}{explain(path)}") from None
    except InputError as error:  # a table that could not be used may be the cause
        doubts = [sheet for sheet in vars(location).get("sheets", ()) if sheet.roles.doubt]
        lines = [f"{sheet.path}: {sheet.roles.doubt}" for sheet in doubts if path.is_dir()]
        raise InputError(f"{error}{listing(lines, 3)}") from None
    return finished(data, location)


@walk.remembering()
def open_annotated(
    root: Path, instances: bool, dataset: MaskDataset | None = None
) -> DatasetSplits:
    """Open images that have a mask each.

    Args:
        root: The data's folder, or a Parquet file.
        instances: True for masks of instances, where a format also has masks of classes.
        dataset: The config's `dataset` section, of which the path is not looked at.

    Returns:
        The splits as they are published. The image source of each is an `AnnotatedSource`.
    """
    dataset = dataset or MaskDataset()
    formats = registry.candidates(MASK, dataset.format, dataset.reader_version)
    if root.is_file() and root.suffix.lower() == ".parquet":
        formats = [parquet.FORMAT]
    elif not root.is_dir():
        raise InputError(
            f"dataset.path: {root} is not a folder. Give the data's folder with --data."
        )
    inner = pascal_voc.skip_devkit_folders(root) if root.is_dir() else root
    location = locate(inner, dataset, instances=instances)
    try:
        data = finished(_open_masks(location, formats), location)
    except NothingFound as error:
        raise InputError(f"{error}{survey(root, registry.candidates(MASK, None))}") from None
    return _with_mask_settings(data, dataset, instances)


def explain(path: Path) -> str:
    """Return lines that say what is at a path, and which format with labels is nearest."""
    return survey(path, registry.candidates(LABEL, None))


def _open_masks(location: Location, formats: Sequence[DatasetFormat]) -> DatasetSplits:
    """Open the location as a whole or else split by split, so its splits may differ in format."""
    for entry in formats:
        if entry.detect(location):
            return dataclasses.replace(entry.open(location), format=entry.name)
    opened: dict[str, DatasetSplits] = {}
    for split in filter(location.mask_split_folders.__contains__, names.SPLITS):
        folder = location.mask_split_folders[split]
        try:
            opened[split] = _open_masks(
                dataclasses.replace(location, path=folder, is_one_split=True), formats
            )
            location.ledger.use(folder)
        except InputError as error:
            lacks_masks = isinstance(error, NothingFound) and location.guessing and bool(opened)
            is_spare = split == names.TEST and names.VAL in opened
            if not (lacks_masks or is_spare):
                raise
            location.ledger.leave(folder, images_and_masks.NO_MASKS if lacks_masks else str(error))
    _drop_other_kinds_of_mask(location, opened)
    if not opened:
        raise _nothing_fits(location, formats, "holds no images with masks")
    first = opened[min(opened, key=names.SPLITS.index)]
    if any(
        data.class_names[: len(first.class_names)] != first.class_names[: len(data.class_names)]
        for data in opened.values()
    ):
        raise InputError(
            f"{location.path}: its splits name their classes differently. Make them agree."
        )
    splits = {split: next(iter(data.by_name.values())) for split, data in opened.items()}
    class_names = max((data.class_names for data in opened.values()), key=len)
    return dataclasses.replace(
        DatasetSplits.of(first.layout, splits, class_names), format=first.format
    )


def _drop_other_kinds_of_mask(location: Location, opened: dict[str, DatasetSplits]) -> None:
    """Leave out a split that has only masks of a kind that training passed over, as DRIVE's has."""
    folders = {}
    for split, data in opened.items():
        masks = getattr(next(iter(data.by_name.values())).image_source, "masks", None)
        if isinstance(masks, FileSource) and location.dataset.reader_version > 1:
            folders[split] = masks.root
    for split, folder in folders.items() if names.TRAIN in folders else ():
        taken = folders[names.TRAIN]
        is_inside = taken.parent == location.mask_split_folders[names.TRAIN]
        if is_inside and folder.name != taken.name and taken.with_name(folder.name).is_dir():
            del opened[split]
            location.ledger.drop(location.mask_split_folders[split], f"it has no {taken.name}/")


def _nothing_fits(location: Location, formats: Sequence[DatasetFormat], what: str) -> NothingFound:
    if location.guessing:
        return NothingFound(f"{location.path}: {what}.")
    return NothingFound(
        f"dataset.format: {location.path} does not fit the format {formats[0].name}, which expects "
        f"{formats[0].expects}. Name another format, or set dataset.format=null to have it guessed."
    )


def _with_mask_settings(
    data: DatasetSplits, dataset: MaskDataset, instances: bool
) -> DatasetSplits:
    sources = (split.image_source for split in data.by_name.values())
    masks = [source.masks for source in sources if isinstance(source, PairedFiles)]
    kind: MaskValues | None = "index" if dataset.mask_values == "auto" else dataset.mask_values
    colours: Colours = dataset.colours
    if dataset.reader_version == 1:
        kind = None
    elif dataset.mask_values == "auto" and not colours:
        kind, colours = infer_mask_values(masks, instances)

    def configured(split: Subset) -> Subset:
        if not isinstance(split.image_source, PairedFiles):
            return split
        files = dataclasses.replace(
            split.image_source,
            colours=colours,
            mask_orientation=dataset.mask_orientation,
            mask_values=kind,
        )
        return dataclasses.replace(split, image_source=files)

    return data.map(configured)
