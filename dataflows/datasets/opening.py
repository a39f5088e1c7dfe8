"""Opening a path: locating the data, detecting its format, and reporting what is not used."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.config.schema import DatasetSettings, MaskFiles
from launcher.core.errors import InputError, listing
from launcher.core.objects import OBJECTS
from launcher.core.paths import as_path, normalised
from launcher.dataflows import questions
from launcher.dataflows.datasets import (
    archives,
    imagenet_labels,
    ledger,
    registry,
    split_names,
    walk,
    wnids,
)
from launcher.dataflows.datasets.box_formats import annotations
from launcher.dataflows.datasets.finder import is_plain_folder
from launcher.dataflows.datasets.format import DatasetFormat, Location, NothingFound, OnlyBoxes
from launcher.dataflows.datasets.label_formats import cifar10
from launcher.dataflows.datasets.mask_formats import (
    cityscapes,
    class_lists,
    images_and_masks,
    oxford_pets,
    pairing,
    pannuke,
    parquet,
    pascal_voc,
)
from launcher.dataflows.datasets.published_splits import with_columns, with_published_splits
from launcher.dataflows.datasets.sources.conversions import as_masks, as_objects
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.sources.mask_sources import (
    AnnotatedSource,
    PairedFiles,
    has_colour_masks,
    infer_mask_values,
)
from launcher.dataflows.datasets.sources.stacks import with_slices
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.datasets.tables.parsing import is_image_name
from launcher.dataflows.datasets.tables.sheet import Sheet
from launcher.dataflows.examples import BOXES, INSTANCES, LABEL, MASK, Boxes, TargetType
from launcher.dataflows.formats.masks import Colours, MaskValues

_MOST_USUAL = ("folders", "images-and-masks")
_DEPTH, _MOST_FOLDERS, _MOST_NAMED = 3, 6, 6


@walk.remembering()
def open_dataset(
    path: Path,
    target: TargetType,
    dataset: DatasetSettings | None = None,
    with_train: bool = True,
    instances: bool = False,
) -> DatasetSplits:
    """Open the data at a path: locate it, detect its format, read it, split it and report the rest.

    Every command that reads a data set comes through here.

    Args:
        path: The data's file or folder.
        target: What each image must come with. With `LABEL`, unlabelled images open too.
        dataset: The config's `dataset` section. Its path is ignored.
        with_train: False if a training split beside a validation split need not be listed.
        instances: True for masks of instances, where a format also has masks of classes.

    Returns:
        The splits as they are published, with nothing held out. For masks, each image source is an
        `AnnotatedSource`; for objects, a `BoxSource`. Polygons serve as masks, and masks of
        instances as objects.
    """
    dataset = dataset or DatasetSettings()
    OBJECTS.limit_cache(dataset.cache_gb)
    if not path.exists():
        raise InputError(
            f"dataset.path: {path} does not exist. Give the data's folder or file with --data."
        )
    if target is not LABEL or not cifar10.FORMAT.detect(Location(path)):
        path = archives.unpacked(path, also_plain_tar=target is not LABEL)
    try:
        return _open(path, target, dataset, with_train, instances)
    except InputError as error:
        if not _needs_converting(path, target, dataset.format, error):
            raise
    if target is MASK:
        return as_masks(_open(path, INSTANCES, dataset, True, instances))
    return as_objects(_open(path, MASK, dataset, True, True), is_guess=not dataset.format)


def _needs_converting(path: Path, target: TargetType, name: str | None, error: InputError) -> bool:
    """Return whether data that lacks masks has polygons in their place, or the other way round."""
    if target not in (MASK, INSTANCES):
        return False
    named = {entry.target for entry in registry.formats_named(name)} if name else set()
    if target is MASK:
        return named == {BOXES} if name else _has_only_boxes(path) and not has_masks(path)
    if name:
        return MASK in named
    return isinstance(error, NothingFound | OnlyBoxes) and has_masks(path)


def _open(
    path: Path, target: TargetType, dataset: DatasetSettings, with_train: bool, instances: bool
) -> DatasetSplits:
    formats = registry.candidates(target, dataset.format)
    if target is MASK and path.is_file():
        if path.suffix.lower() != ".parquet":
            raise InputError(
                f"dataset.path: {path} is not a folder. Give the data's folder with --data."
            )
        formats = registry.candidates(MASK, "parquet")
    location = Location(
        locate(path, target),
        not dataset.format,
        with_train or target is MASK,
        instances,
        dataset=dataset,
        objects=target if isinstance(target, Boxes) else BOXES,
    )
    try:
        read = _open_masks if target is MASK else _open_labels if target is LABEL else _open_boxes
        data = _with_published_splits(read(location, formats), location, target)
    except NothingFound as error:
        raise NothingFound(f"{error}{explain(path, target)}") from None
    data = _with_mask_settings(data, location) if target is MASK else data
    return dataclasses.replace(data, unused=_unused(data, location, target))


def explain(path: Path, target: TargetType = LABEL) -> str:
    """Return lines that say what is at a path, and which format with this target is nearest."""
    return survey(path, registry.candidates(target, None))


def _open_labels(location: Location, formats: Sequence[DatasetFormat]) -> DatasetSplits:
    try:
        if not (found := _detected(location, formats)):
            raise _nothing_fits(location, formats, "is in no format that is read")
        is_guess = found.name == "folders" and location.guessing
        if is_guess and has_masks(location.path, beside_images=False):
            raise InputError(
                f"{location.path}: holds images with masks. Give their images/ folder, or use "
                "segmentation."
            )
        data = _opened(found, location)
        if is_guess and any(map(is_plain_folder, data.class_names)) and _has_boxes(location.path):
            questions.ask_about_labels(
                f"{location.path}: holds images with boxes. Use detection or, if its folders are "
                "the classes, set dataset.format=folders."
            )
        return data
    except NothingFound:
        raise
    except InputError as error:  # A table that could not be used may be the cause.
        lines = [f"{path}: {doubt}" for path, doubt in location.doubts.items()]
        raise InputError(f"{error}{listing(lines if location.path.is_dir() else [], 3)}") from None


def _open_boxes(location: Location, formats: Sequence[DatasetFormat]) -> DatasetSplits:
    if not (found := _detected(location, formats)):
        raise NothingFound(f"{location.path}: holds no images with {location.objects.plural}.")
    return _opened(found, location)


def _detected(location: Location, formats: Sequence[DatasetFormat]) -> DatasetFormat | None:
    return next((entry for entry in formats if entry.detect(location)), None)


def _opened(entry: DatasetFormat, location: Location) -> DatasetSplits:
    return dataclasses.replace(entry.open(location), format=entry.name)


def _open_masks(location: Location, formats: Sequence[DatasetFormat]) -> DatasetSplits:
    """Open the location as a whole or else split by split, so its splits may differ in format."""
    if found := _detected(location, formats):
        return _opened(found, location)
    opened: dict[str, DatasetSplits] = {}
    for split in filter(location.mask_split_folders.__contains__, split_names.SPLITS):
        folder = location.mask_split_folders[split]
        try:
            opened[split] = _open_masks(
                dataclasses.replace(location, path=folder, is_one_split=True), formats
            )
            location.ledger.use(folder)
        except InputError as error:
            lacks_masks = isinstance(error, NothingFound) and location.guessing and bool(opened)
            is_spare = split == split_names.TEST and split_names.VAL in opened
            if not (lacks_masks or is_spare):
                raise
            location.ledger.leave(folder, images_and_masks.NO_MASKS if lacks_masks else str(error))
    _drop_other_kinds_of_mask(location, opened)
    if not opened:
        raise _nothing_fits(location, formats, "holds no images with masks")
    first = opened[min(opened, key=split_names.SPLITS.index)]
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
        if isinstance(masks, FileSource):
            folders[split] = masks.root
    for split, folder in folders.items() if split_names.TRAIN in folders else ():
        taken = folders[split_names.TRAIN]
        is_inside = taken.parent == location.mask_split_folders[split_names.TRAIN]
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


def _with_mask_settings(data: DatasetSplits, location: Location) -> DatasetSplits:
    given, instances = location.dataset, location.instances
    dataset = given if isinstance(given, MaskFiles) else MaskFiles()
    sources = (split.image_source for split in data.by_name.values())
    masks = [source.masks for source in sources if isinstance(source, PairedFiles)]
    kind: MaskValues = "index" if dataset.mask_values == "auto" else dataset.mask_values
    colours: Colours = dataset.colours
    listed = (
        class_lists.ClassList() if instances or data.class_names else class_lists.read(location)
    )
    if listed.colours and not colours and any(map(has_colour_masks, masks)):
        colours = listed.colours
    if dataset.mask_values == "auto" and not colours:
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

    if colours and listed.colours:  # The labels are numbered by the colours that are in use.
        names = dict(zip(listed.colours, listed.names))
        listed = class_lists.ClassList(
            tuple(names.get(each, str(at)) for at, each in enumerate(colours))
        )
    return dataclasses.replace(data.map(configured), class_names=data.class_names or listed.names)


def _with_published_splits(
    data: DatasetSplits, location: Location, target: TargetType
) -> DatasetSplits:
    """Apply the tables and lists that give splits, folds and groups. Cut TIFFs into slices."""
    dataset = location.dataset
    if isinstance(target, Boxes):  # These formats read their lists themselves.
        data = with_columns(data, location, _group_sheets(location))
    else:
        if location.with_train:
            _check_column_keys(data, location)
        data = with_published_splits(data, location)
        data = data.map(lambda split: with_slices(split, dataset.tiff_pages))
    return data


def _group_sheets(location: Location) -> list[Sheet]:
    """Return the tables of groups beside data with boxes, whose other tables are not read."""
    if location.dataset.group_column:
        return location.sheets
    with contextlib.suppress(InputError):
        return [
            sheet
            for sheet in Location(location.path, dataset=location.dataset).sheets
            if sheet.roles.groups
        ]
    return []


def _check_column_keys(data: DatasetSplits, location: Location) -> None:
    dataset, sheets = location.dataset, location.sheets
    has_columns = bool(sheets) or data.format in ("parquet", "webdataset")
    has_splits = bool(data.split_note) or any(
        sheet.roles.split is not None or sheet.roles.flags for sheet in sheets
    )
    found = {"file_column": has_columns, "label_column": has_columns, "split_column": has_splits}
    for key, is_found in found.items():
        if (column := getattr(dataset, key)) and not is_found:
            raise InputError(f"dataset.{key}: no table of {location.path} has the column {column}.")


def _unused(data: DatasetSplits, location: Location, target: TargetType) -> dict[str, str]:
    """Return the files and folders beside the data that were not read, each with the reason."""
    path = location.path
    if isinstance(target, Boxes):
        return location.ledger.unused(path, with_folders=True) if location.with_train else {}
    unused = location.ledger.unused(path, with_folders=data.format != "hovernet-patches")
    first = next(iter(data.by_name.values()))
    if first.labels is None and not isinstance(first.image_source, AnnotatedSource):
        unused |= (
            location.doubts if location.sheets else {}
        )  # even of a table that gives the splits
    if path.is_file() and split_names.split_word(path.stem) and location.with_train:
        for file in walk.other_files(path.parent):
            if file != path and file.suffix == path.suffix and split_names.split_word(file.stem):
                unused[str(file)] = "give its folder with --data to use all splits"
    if data.class_names != wnids.all_wnids():
        return unused
    is_label_file = imagenet_labels.LABEL_FILE.fullmatch
    return {file: why for file, why in unused.items() if not is_label_file(Path(file).name)}


def locate(path: Path, target: TargetType) -> Path:
    """Return where the data begins in an existing path, past the folders that only wrap it."""
    if isinstance(target, Boxes):
        whole = normalised(path.absolute())
        return next((inner for inner in _wrapped(whole) if _has_yaml(inner)), whole)
    if target is LABEL:
        return _unwrapped(imagenet_labels.skip_kaggle_folders(path))
    return _unwrapped(pascal_voc.skip_devkit_folders(path) if path.is_dir() else path)


@walk.remembering()
def guess_target(dataset: DatasetSettings) -> TargetType:
    """Return the target type that data seems to have, for a command that names no experiment."""
    if not (path := dataset.path):
        return LABEL
    OBJECTS.limit_cache(dataset.cache_gb)
    if path.exists() and not cifar10.FORMAT.detect(Location(path)):
        path = archives.unpacked(path)
    formats = registry.formats_named(dataset.format) if dataset.format else registry.FORMATS
    targets = list(dict.fromkeys(entry.target for entry in formats))
    if len(targets) > 1 and BOXES in targets:
        if _has_only_boxes(path):
            return BOXES
        targets.remove(BOXES)
    if len(targets) == 1:
        return targets[0]
    return MASK if not dataset.task and has_masks(path) else LABEL


def has_masks(root: Path, beside_images: bool = True, depth: int = 2) -> bool:
    """Return whether a path, or a folder up to `depth` levels below it, seems to hold masks.

    It looks at a few folders only, so it is quick on a large set of labelled images. Without
    `beside_images`, masks count only where the images cannot be read apart from them.
    """
    location = Location(root)
    if beside_images and parquet.detect(location):
        return True
    if not root.is_dir():
        return False
    folders = location.subfolders
    if any(entry.hints(location) for entry in registry.candidates(MASK, None)):
        return True
    if images_and_masks.has_mask_folder(root) and (beside_images or not location.split_folders):
        return True
    files = [entry.name for entry in walk.entries(root) if not entry.is_dir()]
    if beside_images and pairing.masks_beside_images(name for name in files if is_image_name(name)):
        return True
    inner = next(iter(location.split_folders.values()), None) or next(iter(folders), None)
    if inner is not None:
        return (depth > 0 and has_masks(inner, beside_images, depth - 1)) or (
            depth == 2 and pannuke.detect(location)
        )
    arrays = [name for name in files if name.lower().endswith(".npy")]
    has_labels = any({"y", "labels"} & set(split_names.words(name)) for name in arrays)
    return bool(arrays) and not has_labels and not next(walk.images_below(root), None)


def _has_only_boxes(path: Path) -> bool:
    """Return whether data has annotation files of boxes, and no masks."""
    return _has_boxes(path) and not (path.is_dir() and _has_mask_images(path))


def _has_boxes(path: Path) -> bool:
    location, formats = Location(locate(path, BOXES)), registry.candidates(BOXES, None)
    return path.exists() and any(entry.hints(location) for entry in formats)


def _has_mask_images(root: Path) -> bool:
    """Return whether a folder near the top is named for masks or annotations, and has images."""
    for folder in annotations.folders_near(root):
        for inner in walk.subfolders(folder):
            is_named = split_names.names_masks(inner.name) or inner.name.lower().startswith(
                "segmentation"
            )
            if is_named and next(walk.images_below(inner), None):
                return True
    return any(
        (folder / "CLS-LOC").is_dir() for folder in annotations.folders_near(root)
    )  # ILSVRC12


def _unwrapped(path: Path) -> Path:
    """Return the folder inside the one that an archive was unpacked to, if that is all it holds."""
    inside = list(_wrapped(path))
    if whole := next(filter(_is_a_whole_data_set, inside), None):
        return whole
    if not inside or any(split_names.split_word(folder.name) for folder in inside):
        return path
    has_only_folders = len(walk.entries(inside[-1])) == len(walk.other_files(inside[-1])) + len(
        folders := walk.subfolders(inside[-1])
    )
    return inside[-1] if has_only_folders and len(folders) > 1 else path


def _wrapped(path: Path) -> Iterator[Path]:
    """Yield each folder that is all the data which the one before it holds."""
    for _ in range(4):
        folders = walk.subfolders(path) if path.is_dir() else []
        if len(folders) != 1 or (
            split_names.split_word(folders[0].name) and not walk.subfolders(folders[0])
        ):
            return
        has_data = any(file.parent == path for file in ledger.data_files(path))
        if has_data or _has_yaml(path) or len(walk.entries(path)) > len(walk.other_files(path)) + 1:
            return
        yield (path := folders[0])


def _has_yaml(folder: Path) -> bool:
    return any(
        file.name.lower().startswith("data") and file.suffix in (".yaml", ".yml")
        for file in walk.other_files(folder)
    )


def _is_a_whole_data_set(folder: Path) -> bool:
    """Return whether a folder has splits, tables or the like, which a class or a split has not."""
    location = Location(folder)
    if (
        len(location.split_folders) > 1
        or cityscapes.detect(location)
        or oxford_pets.detect(location)
    ):
        return True
    if split_names.split_word(folder.name):
        return False
    files = [file for file in ledger.data_files(folder) if file.suffix.lower() != ".json"]
    has_tables = any(
        file.suffix.lower() != ".txt" or split_names.split_word(file.stem) for file in files
    )
    is_voc = walk.named(location.subfolders, ("segmentationclass", "segmentationobject"))
    return (
        bool(is_voc or location.split_folders)
        or (has_tables and len(files) < 100)
        or (folder / "images.txt").is_file()
    )


def survey(path: Path, formats: Sequence[DatasetFormat]) -> str:
    """Return lines for an error message: what is at `path`, and what `formats` would need."""
    lines: list[str] = []
    seen = [path.name.lower()]
    if path.is_dir():
        _describe(path, path, lines, seen)

    def closeness(entry: DatasetFormat) -> tuple[int, bool]:
        clues = {
            found[0] for name in seen if entry.clues and (found := re.search(entry.clues, name))
        }
        return len(clues), entry.name in _MOST_USUAL and not clues

    nearest = max(formats, key=closeness)
    return (
        f"\nFound:{listing(lines or [path.name], 12)}\n"
        f"The nearest format is {nearest.name}, which expects {nearest.expects}. dataset.format "
        f"names one of: {', '.join(entry.name for entry in formats)}."
    )


def _describe(folder: Path, root: Path, lines: list[str], seen: list[str]) -> None:
    entries = walk.entries(folder)
    folders = [as_path(entry.path) for entry in entries if entry.is_dir()]
    by_suffix = collections.defaultdict(list)
    for entry in entries:
        if not entry.is_dir():
            by_suffix[Path(entry.name).suffix.lower()].append(entry.name)
    parts = [f"{each.name}/" for each in folders[:_MOST_NAMED]]
    parts += [f"{len(folders) - _MOST_NAMED} more folders"] * (len(folders) > _MOST_NAMED)
    for files in list(by_suffix.values())[:_MOST_NAMED]:
        parts += files if len(files) < 3 else [f"{len(files):,} files like {files[0]}"]
    seen += [entry.name.lower() for entry in entries[:1000]]
    lines.append(f"{folder.relative_to(root)}/: {', '.join(parts) or 'nothing'}")
    if len(folder.relative_to(root).parts) < _DEPTH:
        for inner in folders[: _MOST_FOLDERS if folder == root else 2]:
            _describe(inner, root, lines, seen)
