"""The registered dataset formats.

To add one, write a file with a `DatasetFormat`, such as label_formats/npz.py, and list it here.
"""

from launcher.core.errors import InputError, suggestion
from launcher.dataflows.datasets.box_formats import coco, cvat, labelme, yolo
from launcher.dataflows.datasets.box_formats import pascal_voc as voc_boxes
from launcher.dataflows.datasets.format import DatasetFormat
from launcher.dataflows.datasets.label_formats import (
    cifar10,
    cub,
    hugging_face,
    idx,
    image_folders,
    lists,
    npz,
    oxford_pets,
    parquet,
    roboflow,
    table,
    tar,
    tfrecord,
    tiny_imagenet,
    webdataset,
)
from launcher.dataflows.datasets.mask_formats import (
    cityscapes,
    hovernet_patches,
    images_and_masks,
    instance_folders,
    pannuke,
    pascal_voc,
)
from launcher.dataflows.datasets.mask_formats import oxford_pets as pet_masks
from launcher.dataflows.datasets.mask_formats import parquet as parquet_masks
from launcher.dataflows.datasets.mask_formats import roboflow as roboflow_masks
from launcher.dataflows.examples import TargetType

# The guess is the first format with the wanted target that detects the path. A change of this
# order changes the data of existing runs.
FORMATS = (
    cifar10.FORMAT,
    parquet.FORMAT,
    webdataset.FORMAT,
    tar.FORMAT,
    cub.FORMAT,
    tiny_imagenet.FORMAT,
    oxford_pets.FORMAT,
    roboflow.FORMAT,
    hugging_face.FORMAT,
    table.FORMAT,
    lists.FORMAT,
    idx.FORMAT,
    tfrecord.FORMAT,
    npz.FORMAT,
    image_folders.FORMAT,
    pascal_voc.FORMAT,
    cityscapes.FORMAT,
    pet_masks.FORMAT,
    pannuke.FORMAT,
    parquet_masks.FORMAT,
    roboflow_masks.FORMAT,
    instance_folders.FORMAT,
    images_and_masks.FORMAT,
    hovernet_patches.FORMAT,
    yolo.FORMAT,
    coco.FORMAT,
    voc_boxes.FORMAT,
    labelme.FORMAT,
    cvat.FORMAT,
)


def formats_named(name: str) -> list[DatasetFormat]:
    """Return the formats with this name, in any case: one for each target that it has."""
    if found := [entry for entry in FORMATS if entry.name == name.lower()]:
        return found
    known = dict.fromkeys(entry.name for entry in FORMATS)
    raise InputError(f"dataset.format: there is no format {name}. {suggestion(name, known)}")


def candidates(target: TargetType, name: str | None) -> list[DatasetFormat]:
    """Return the formats to try in turn, given dataset.format."""
    offering = [entry for entry in FORMATS if type(entry.target) is type(target)]
    if not name:
        return offering
    named = formats_named(name)[0]
    if found := [entry for entry in offering if entry.name == named.name]:
        return found
    raise InputError(
        f"dataset.format: {named.name} gives {named.target.plural}, but this experiment reads "
        f"the formats with {target.plural}: {', '.join(entry.name for entry in offering)}."
    )
