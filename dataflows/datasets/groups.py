"""Groups of examples that belong on one side of a split, such as a patient's images."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from launcher.config.schema import DatasetSettings
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.dataflows.datasets.sides import joined
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.datasets.tables.parsing import title_key

_GROUP_TITLE = re.compile(
    r"(patient|subject|participant|case|study|lesion|slide|wsi|video)"
    r"(id|uid|no|nr|num|number|name|code)?"
)


def is_group_title(title: str, dataset: DatasetSettings) -> bool:
    """Return whether a column is dataset.group_column or, without that key, is like patient_id."""
    if dataset.group_column:
        return title_key(title) == title_key(dataset.group_column)
    return dataset.prevent_leaks and bool(_GROUP_TITLE.fullmatch(title_key(title)))


def with_groups(
    data: DatasetSplits, columns: Mapping[str, Sequence[str]], dataset: DatasetSettings, source: str
) -> DatasetSplits:
    """Return the data with the groups that some columns give.

    Args:
        data: The splits as they are published.
        columns: A cell for each example of all splits, end to end, by title. It may be empty.
        dataset: The config's `dataset` section.
        source: The file that has the columns, for messages.
    """
    if (train := data.train) is None:
        return data
    missing = {"", *(text.casefold() for text in dataset.missing_labels)}
    keys = {}
    for title, cells in columns.items():
        if dataset.group_column and not all(cells[: len(train)]):
            lacking = [train.name(at) for at in range(len(train)) if not cells[at]]
            raise InputError(
                f"dataset.group_column: {source} has no row for these:{listing(lacking)}"
            )
        keys[title] = np.array(
            [f"\0{at}." if cell.casefold() in missing else cell for at, cell in enumerate(cells)]
        )
    if not dataset.group_column:
        keys = {title: key for title, key in keys.items() if _divides(train, key[: len(train)])}
    if not keys:
        return data
    groups = next(iter(keys.values())) if len(keys) == 1 else joined(*keys.values())
    parts = np.split(groups, np.cumsum(list(map(len, data.by_name.values())))[:-1])
    is_enforced = dataset.group_column and dataset.prevent_leaks
    if not is_enforced and len(shared := np.intersect1d(parts[0], groups[len(train) :])):
        log.warning(
            "The data's own splits share %d groups of %s. To train on none of those, name the "
            "column in dataset.group_column, with dataset.prevent_leaks.",
            *(len(shared), " and ".join(keys)),
        )
    splits: dict[str, Any] = {
        name: dataclasses.replace(split, groups=part)
        for (name, split), part in zip(data.by_name.items(), parts)
    }
    return dataclasses.replace(data, grouped_by=" and ".join(keys), **splits)


def _divides(train: Subset, groups: Array) -> bool:
    """Return whether a column has several groups, and more than one in some class."""
    count = len(np.unique(groups))
    if train.labels is None or train.labels.ndim > 1:
        return count > 1
    pairs = len(set(zip(groups.tolist(), train.labels.tolist())))
    return count > 1 and pairs > len(np.unique(train.labels))
