"""Configs as plain nested dictionaries."""

from typing import Any

Tree = dict[str, Any]


def merge(lower: Any, upper: Any) -> Any:
    """Return `lower` overridden by `upper`, without changing either.

    Sections merge key by key. A section whose keys are indices changes those items of a list.
    """
    if isinstance(lower, dict) and isinstance(upper, dict):
        return lower | {name: merge(lower.get(name), value) for name, value in upper.items()}
    if (
        isinstance(lower, list)
        and isinstance(upper, dict)
        and upper
        and set(upper) <= set(map(str, range(len(lower))))
    ):
        return [
            merge(item, upper[str(index)]) if str(index) in upper else item
            for index, item in enumerate(lower)
        ]
    return upper


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return a tree's values by dotted name. The items of a list of sections are numbered."""
    if isinstance(tree, list) and tree and isinstance(tree[0], dict):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    leaves: dict[str, Any] = {}
    for part, value in tree.items():
        if isinstance(value, dict | list):
            leaves |= flatten(value, f"{prefix}{part}.")
        else:
            leaves[f"{prefix}{part}"] = value
    return leaves
