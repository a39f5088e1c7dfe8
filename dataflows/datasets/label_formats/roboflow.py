"""The `roboflow` format for labels: each split has a _classes.csv with a column for each class."""

from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables import listing
from launcher.dataflows.datasets.tables.sheet import Sheet
from launcher.dataflows.examples import LABEL


def detect(location: Location) -> bool:
    """Return whether the location has a _classes.csv that names images."""
    return bool(_tables(location))


def open_splits(location: Location) -> DatasetSplits:
    """Index the files that those tables name."""
    return listing.open_sheets(location, _tables(location), "a Roboflow export")


def _tables(location: Location) -> list[Sheet]:
    sheets = [sheet for sheet in location.sheets if sheet.path.name.lower() == "_classes.csv"]
    for sheet in sheets:  # a class may be called label, or train
        others = [at for at in range(len(sheet.parsed.header.titles)) if at != sheet.file_column]
        if not location.dataset.label_column and sheet.roles.are_binary(others):
            sheet.roles.make_one_hot(others)
    return listing.label_sheets(location, sheets, location.finder)


FORMAT = DatasetFormat(
    name="roboflow",
    target=LABEL,
    expects="_classes.csv beside the images of each split",
    detect=detect,
    open=open_splits,
    clues=r"^_classes\.csv$|roboflow",
)
