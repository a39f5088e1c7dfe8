"""The image files that `predict` is given."""

from collections.abc import Iterable
from pathlib import Path

from launcher.config.schema import Config
from launcher.core.errors import InputError
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.probe import probed_decoding, with_decoding
from launcher.dataflows.datasets.sources.file_index import IndexBuilder
from launcher.dataflows.datasets.sources.stacks import with_slices
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.formats.samples import Decoding


def index_inputs(paths: Iterable[Path]) -> Subset:
    """Return the files and folders named on the command line as one unlabelled split."""
    index = IndexBuilder(Path())
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        if not path.is_dir():
            index.add(str(path), walk.size_of(path))
        elif found := list(walk.images_below(path)):
            for name, size in found:
                index.add(str(path / name), size)
        else:
            raise InputError(f"{path}: holds no images.")
    return Subset.whole(index.finish(), None)


def as_trained_on(inputs: Subset, config: Config) -> Subset:
    """Return the inputs decoded as the data of a model with this config was."""
    dataset, shape = config.dataset, list(config.model.image_shape or ())
    pages = dataset.tiff_pages
    if pages == "auto" and not dataset.bands and shape[2:]:
        pages = "slices" if shape[2] == 1 else "bands"
    inputs = with_slices(inputs, pages)
    return with_decoding(inputs, probed_decoding([inputs], Decoding.of(dataset)))
