"""The `hf-imagefolder` format: images with a metadata.csv, .jsonl or .parquet in their folder."""

from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.label_formats import table
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables import listing
from launcher.dataflows.datasets.tables.parsing import title_key
from launcher.dataflows.datasets.tables.sheet import Sheet
from launcher.dataflows.examples import LABEL


def detect(location: Location) -> bool:
    """Return whether the location has metadata files with labels."""
    return bool(table.chosen(location, _is_metadata))


def open_splits(location: Location) -> DatasetSplits:
    """Index the files that the metadata names."""
    sheets = table.chosen(location, _is_metadata)
    return listing.open_sheets(location, sheets, f"image folders with {sheets[0].path.name}")


def _is_metadata(sheet: Sheet) -> bool:
    title = title_key(sheet.parsed.header.titles[sheet.file_column])
    return sheet.path.stem.lower() == "metadata" and title == "filename"


FORMAT = DatasetFormat(
    name="hf-imagefolder",
    target=LABEL,
    expects="metadata.csv or metadata.jsonl with file_name, beside the images",
    detect=detect,
    open=open_splits,
    clues=r"^metadata\.",
)
