"""The formats, in the order in which they are tried."""

from launcher.dataflows.datasets.label_formats import cifar10, idx, tfrecord
from launcher.dataflows.datasets.mask_formats import hovernet_patches, instance_folders, pascal_voc
from launcher.dataflows.datasets.version_1 import image_folders, images_and_masks, npz, table, tar

FORMATS = (
    cifar10.FORMAT,
    table.FORMAT,
    idx.FORMAT,
    tfrecord.FORMAT,
    tar.FORMAT,
    npz.FORMAT,
    image_folders.FORMAT,
    pascal_voc.FORMAT,
    images_and_masks.FORMAT,
    instance_folders.FORMAT,
    hovernet_patches.FORMAT,
)
