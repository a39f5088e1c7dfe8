"""The `folders` format: one folder a class, or a flat folder; perhaps a folder for each split.

A flat folder of ILSVRC12's validation images gets its labels from a label file nearby.
"""

import collections
from pathlib import Path, PurePosixPath

from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows import questions
from launcher.dataflows.datasets import folders, imagenet_labels, split_names
from launcher.dataflows.datasets.format import DatasetFormat, Location, NothingFound
from launcher.dataflows.datasets.groups import with_groups
from launcher.dataflows.datasets.label_formats import idx, tar, tfrecord
from launcher.dataflows.datasets.mask_formats import pairing
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.split_names import TEST, TRAIN, VAL
from launcher.dataflows.datasets.splits import DatasetSplits, evenly_spaced
from launcher.dataflows.examples import LABEL

_SAMPLED = 512


def detect(location: Location) -> bool:
    """Return whether the location is a folder. As any folder will do, this format is tried last."""
    return location.path.is_dir()


def open_splits(location: Location) -> DatasetSplits:
    """Index the images below the location."""
    if location.guessing:
        _check_passed_over_archives(location)
    sources = _index_split_folders(location) or _index(location, location.path, None)
    label_file = ""
    if list(sources) == [TRAIN] and not location.split_folders:
        source, label_file = imagenet_labels.attach_labels(sources[TRAIN], location.path)
        sources = {VAL if label_file else TRAIN: source}  # those files describe validation only
    elif (split := VAL if VAL in sources else TEST) in sources:
        near = location.split_folders.get(split, location.path)
        sources[split], label_file = imagenet_labels.attach_labels(sources[split], near)
    data = folders.from_sources(location, sources, label_file)
    if location.dataset.class_folders != "inner" or not location.dataset.prevent_leaks:
        return data
    outer = [
        PurePosixPath(split.name(index)).parent.parent.name
        for split in data.by_name.values()
        for index in range(len(split))
    ]
    settings = location.dataset.replace(group_column=None)
    return with_groups(data, {"their outer folder": outer}, settings, str(location.path))


def _check_passed_over_archives(location: Location) -> None:
    """Refuse to guess beside an archive that cannot be opened."""
    if location.split_folders or not location.files:
        return
    as_if_named = Location(location.path, False, location.with_train)
    for archive_format in (idx.FORMAT, tfrecord.FORMAT, tar.FORMAT):
        if archive_format.detect(as_if_named):
            archive_format.open(as_if_named)
            return


def _index_split_folders(location: Location) -> dict[str, FileSource]:
    """Index each split's own folder. Empty if there are none, or if they hold further splits."""
    sources: dict[str, FileSource] = {}
    for split, folder in location.split_folders.items():
        if split == TRAIN and VAL in location.split_folders and not location.with_train:
            location.ledger.use(folder)
            continue
        try:
            found = _index(location, folder, split)
        except NothingFound:
            if split == TRAIN or not location.split_folders.keys() - {split}:
                raise
            questions.missing(location.dataset, f"{folder}: holds no images.")
            continue
        if list(found) != [split]:
            return {}
        sources |= found
    return sources


def _index(location: Location, folder: Path, split: str | None) -> dict[str, FileSource]:
    """Index the images below a folder, by split, and labelled by their class folder."""
    if location.guessing and (shards := tfrecord.shards_in(folder)):
        location.ledger.use(folder)
        return {split or TRAIN: tfrecord.index_shards(location, shards)}
    source = folders.index_folder(folder)
    sample = [source.name(row) for row in evenly_spaced(len(source), _SAMPLED)]
    is_special = (split_names.split_word, split_names.is_part, split_names.is_generic)
    has_more = any(name.count("/") > 1 for name in sample) or any(
        test(name) for name in source.classes for test in is_special
    )
    if not (has_more or pairing.may_have_masks(source)):
        location.ledger.use(*([folder] if split else location.subfolders))
        return {split or TRAIN: source}
    return _placed(location, source, split)


def _placed(location: Location, source: FileSource, split: str | None) -> dict[str, FileSource]:
    files = source.names()
    masks = pairing.masks_beside_images(files) if location.guessing else set()
    if masks:
        log.info("%d files, such as %s, are masks, and are no examples.", len(masks), min(masks))
    places = split_names.folder_roles(map(split_names.folder_of, files), split)
    if (
        not location.guessing
        and len(source.classes) > 1
        and not any(each.classes for each in places.values())
    ):
        places = {  # the format was named, so folders such as part_1 and part_2 are its classes
            folder: place._replace(classes=(folder.partition("/")[0],))
            if split_names.is_part(folder)
            else place
            for folder, place in places.items()
        }
    if location.dataset.class_folders == "inner":
        places = {key: place._replace(classes=place.classes[-1:]) for key, place in places.items()}
    elif location.guessing and location.dataset.class_folders == "auto":
        places = _checked_depth(location, source.root, places)
    by_split = collections.defaultdict(list)
    for row, file in enumerate(files):
        if file not in masks and (place := places.get(split_names.folder_of(file))):
            by_split[place.split or TRAIN].append((row, next(iter(place.classes), None)))
    for folder in set(map(split_names.folder_of, files)):
        if folder in places:
            location.ledger.use(source.root / folder)
        else:
            location.ledger.leave(source.root / folder, "its images are in no split or part")
    if not by_split:
        raise InputError(f"{source.root}: none of its images is in a split.")
    return {name: source.select(*zip(*rows)) for name, rows in by_split.items()}


def _checked_depth(
    location: Location, root: Path, places: dict[str, split_names.FolderRole]
) -> dict[str, split_names.FolderRole]:
    """Skip a lone folder that tables reach into, and ask if the classes seem to lie deeper."""
    inside = collections.defaultdict(set)
    for _, classes in places.values():
        inside[classes[:1]].add(classes[1:2])
    first, *others = sorted(inside.values(), key=len, reverse=True)
    if () in first or len(first) < 2:
        return places
    if not others and location.sheets:
        return {key: place._replace(classes=place.classes[1:]) for key, place in places.items()}
    if others and all(() not in each and each & first for each in others):
        questions.ask_about_labels(
            f"{root}: its classes may be folders such as {min(inside)[0]}, or those in them, such "
            f"as {min(first)[0]}. Set dataset.class_folders to outer or to inner."
        )
    return places


FORMAT = DatasetFormat(
    name="folders",
    target=LABEL,
    expects="a folder of images, or of one folder for each class",
    detect=detect,
    open=open_splits,
)
