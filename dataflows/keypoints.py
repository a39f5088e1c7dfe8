"""The names of an object's keypoints, which of them a flip swaps, and COCO's own."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Pairs = tuple[tuple[str, str], ...]

HIDDEN, VISIBLE = 1, 2  # A keypoint is (x, y, visibility), and (0, 0, 0) if it is not labelled.

DEFAULT_SIGMA = 0.05
# How far people's labels of each part differ, as a share of the person's size, in COCO's order.
_COCO_PARTS = {"eye": 0.025, "ear": 0.035, "shoulder": 0.079, "elbow": 0.072, "wrist": 0.062}
_COCO_PARTS |= {"hip": 0.107, "knee": 0.087, "ankle": 0.089}
_COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma for part, sigma in _COCO_PARTS.items() for side in ("left", "right")
}

_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_WORD = re.compile(r"left|right|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_a-zA-Z]+")


class Skeleton(NamedTuple):
    """A set of keypoints.

    Attributes:
        names: Their names, or else their numbers from 0.
        edges: The pairs that a picture joins.
        mirrored: Each keypoint with what a flip makes of it, if the data says so.
    """

    names: tuple[str, ...] = ()
    edges: Pairs = ()
    mirrored: Pairs = ()

    @classmethod
    def union(cls, skeletons: Iterable["Skeleton"]) -> "Skeleton":
        """Return all keypoints of several. Numbers, and names in several orders, are sorted."""
        distinct = list(dict.fromkeys(skeletons))
        columns = (dict.fromkeys(itertools.chain(*column)) for column in zip(cls(), *distinct))
        names, edges, mirrored = map(tuple, columns)
        if any(each.names != names for each in distinct) or "".join(names).isdecimal():
            names = tuple(sorted(names, key=lambda name: name.zfill(9 * name.isdecimal())))
        return cls(names, edges, mirrored)

    def renamed(self, names: Sequence[str]) -> "Skeleton":
        """Return the same keypoints under other names."""
        new = dict(zip(self.names, names))
        edges, mirrored = (tuple((new[a], new[b]) for a, b in pairs) for pairs in self[1:])
        return Skeleton(tuple(names), edges, mirrored)

    def flip_idx(self) -> tuple[int, ...]:
        """Return each keypoint's place after a flip, or none if left and right are unknown."""
        places = {name: at for at, name in enumerate(self.names)}
        if stated := dict(self.mirrored):
            return tuple(places[stated.get(name, name)] for name in self.names)
        words = [tuple(word.lower() for word in _WORD.findall(name)) for name in self.names]
        swapped = [tuple(_OTHER_SIDE.get(word, word) for word in each) for each in words]
        if swapped == words or len(set(words)) < len(words) or set(swapped) != set(words):
            return ()
        unpaired = ["".join(each) for each, other in zip(words, swapped) if each == other]
        if len({name.replace("r", "l") for name in unpaired}) < len(unpaired):  # FL_paw and FR_paw
            return ()
        return tuple(map(words.index, swapped))


def are_numbers(names: Sequence[str]) -> bool:
    """Return whether keypoints have no names, but count from 0 or from 1."""
    return any(list(names) == [str(at + first) for at in range(len(names))] for first in (0, 1))


def coco_sigmas(names: Sequence[str]) -> tuple[float, ...]:
    """Return the sigmas of COCO's 17 keypoints, or none if these are others."""
    if len(names) == len(_COCO_SIGMAS) and are_numbers(names):
        return tuple(_COCO_SIGMAS.values())
    plain = ["_".join(_WORD.findall(name)).lower() for name in names]
    return tuple(map(_COCO_SIGMAS.__getitem__, plain)) if set(plain) == set(_COCO_SIGMAS) else ()
