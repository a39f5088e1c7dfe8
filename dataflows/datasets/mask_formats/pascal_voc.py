"""The `pascal-voc` format: masks of classes and of instances, and a list of stems a split."""

from pathlib import Path

from launcher.core import limits
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.core.files import read_text
from launcher.dataflows import questions
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.mask_formats import pairing
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import MASK

DEVKIT_FOLDERS = ("vocdevkit", "voc2012", "voc2007")
_HINTS = (*DEVKIT_FOLDERS, "segmentationclass", "segmentationobject")
IMAGE_FOLDER = "jpegimages"
_VOID = 255


def skip_devkit_folders(root: Path) -> Path:
    """Return the folder inside `VOCdevkit/VOC2012/` and the like, or else `root` itself."""
    inner = walk.named(walk.subfolders(root), DEVKIT_FOLDERS)
    return skip_devkit_folders(inner) if inner else root


def detect(location: Location) -> bool:
    """Return whether the location is a whole data set with `JPEGImages/`."""
    if location.is_one_split or not walk.named(location.subfolders, (IMAGE_FOLDER,)):
        return False
    has_own_masks = any(
        each.name.lower().startswith("segmentation") for each in location.subfolders
    )
    others = walk.named(location.subfolders, pairing.MASK_FOLDERS)
    return has_own_masks or not (others and next(walk.images_below(others), None))


def open_splits(location: Location) -> DatasetSplits:
    """Pair the listed images with their masks. Without lists, every mask is for training."""
    root = location.path
    kind = "SegmentationObject" if location.instances else "SegmentationClass"
    image_folder = walk.named(location.subfolders, (IMAGE_FOLDER,))
    mask_folder = walk.named(location.subfolders, (kind.lower(),))
    if not image_folder or not mask_folder:
        raise InputError(f"{root}: has Pascal VOC's JPEGImages/ but no {kind}/.")
    images, masks = pairing.FilesByStem(image_folder), pairing.FilesByStem(mask_folder)

    def open_split(lines: list[str]) -> Subset | None:
        stems = sorted(set(lines) - {""})
        missing = [
            f"{stem} in {files.folder}"
            for stem in stems
            for files in (images, masks)
            if stem not in files.names
        ]
        if missing:
            what = f"{root}: {len(missing):,} listed files are missing."
            questions.missing(location.dataset, what, listing(missing))
        stems = [stem for stem in stems if stem in images.names and stem in masks.names]
        if not stems:
            return None
        void = _VOID if location.instances else None
        return Subset.whole(pairing.pair_files(images, masks, stems, void), None)

    lists = _read_lists(location)
    if not (lists.get("train") or lists.get("val") or "test" in lists):
        lists["train"] = list(masks.names)
    if "val" in lists and not any(lists["val"]):
        questions.missing(location.dataset, f"{root}: its list of validation images is empty.")
    held = {*lists.get("val", ()), *lists.get("test", ())} - {""}
    lists["train"] = [stem for stem in lists.get("train", masks.names) if stem not in held]
    if not set(lists.get("test", ())) - {""} <= masks.names.keys():  # VOC 2012 keeps those
        log.warning("%s: the masks of its test split are missing, so that is unused.", root)
        del lists["test"]
    location.ledger.use(image_folder, mask_folder)
    location.ledger.use(*(each for each in location.subfolders if each.name.startswith("Segm")))
    found = {split: open_split(stems) for split, stems in lists.items()}
    return DatasetSplits.of("Pascal VOC", {name: each for name, each in found.items() if each})


def _read_lists(location: Location) -> dict[str, list[str]]:
    """Return the stems that each split's list has."""
    sets = walk.named(location.subfolders, ("imagesets",))
    inner = sets and (walk.named(walk.subfolders(sets), ("segmentation",)) or sets)
    files = (
        [file for file in walk.other_files(inner) if file.suffix.lower() == ".txt"] if inner else []
    )
    by_split = location.by_split(file for file in files if not split_names.other_words(file.stem))
    paths = {split: each[0] for split, each in by_split.items() if split}
    for file in files:
        location.ledger.leave(file, "it is not train.txt, val.txt or test.txt")
    location.ledger.use(
        *(file for file in files if split_names.split_word(file.stem) == "trainval")
    )
    location.ledger.use(*paths.values())
    return {
        split: [
            line.strip()
            for line in walk.normalize_nfc(read_text(path, limits.TABLE_BYTES)).split("\n")
        ]
        for split, path in paths.items()
        if path.is_file()
    }


FORMAT = DatasetFormat(
    name="pascal-voc",
    target=MASK,
    expects="Pascal VOC's JPEGImages/, SegmentationClass/ and ImageSets/",
    detect=detect,
    open=open_splits,
    hints=lambda location: bool(walk.named(location.subfolders, _HINTS)),
    clues="jpegimages|segmentation(class|object)|imagesets|^voc",
)
