"""The `oxford-pets` format for labels: an image's breed is its name without the number."""

from pathlib import PurePosixPath

from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.mask_formats import oxford_pets
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables import listing
from launcher.dataflows.examples import LABEL


def open_splits(location: Location) -> DatasetSplits:
    """Index the images. annotations/trainval.txt and test.txt split them, as they do any data."""
    images, trimaps = oxford_pets.folders(location)
    assert images and trimaps
    entries = []
    for name, _ in walk.images_below(images):
        stem = walk.normalize_nfc(PurePosixPath(name).stem)
        entries.append(listing.TableEntry(f"{images.name}/{name}", stem.rpartition("_")[0] or stem))
    location.ledger.use(trimaps)
    return listing.from_entries(location, entries, "Oxford-IIIT Pet's breeds")


FORMAT = DatasetFormat(
    name="oxford-pets",
    target=LABEL,
    expects="images/ and annotations/trimaps/",
    detect=oxford_pets.detect,
    open=open_splits,
    clues=r"^trimaps$",
)
