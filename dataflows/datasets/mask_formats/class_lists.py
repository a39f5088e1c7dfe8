"""The files that name a mask's classes: labelme's class_names.txt and CVAT's labelmap.txt."""

import re
from typing import NamedTuple

from launcher.core import limits
from launcher.core.errors import InputError
from launcher.core.files import read_text
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import Location

_FILES = ("labelmap.txt", "class_names.txt")
_COLOURED = re.compile(r"(.+?):" + ",".join([r"\s*([0-9]{1,3})\s*"] * 3) + "(:.*)?")


class ClassList(NamedTuple):
    """The name of each label from 0 and, if the file has them, the colours."""

    names: tuple[str, ...] = ()
    colours: tuple[tuple[int, int, int], ...] = ()


def read(location: Location) -> ClassList:
    """Return the classes of the file that lies at the top of the data, if there is one."""
    if not (file := walk.named(location.files, _FILES)):
        return ClassList()
    lines = map(str.strip, walk.normalize_nfc(read_text(file, limits.CONFIG_BYTES)).split("\n"))
    names = [line for line in lines if line and line[0] != "#" and line != "__ignore__"]
    found = ClassList(tuple(name.partition("::")[0] for name in names))
    if all(matches := [_COLOURED.fullmatch(name) for name in names]):
        coloured = [(m[1], (int(m[2]), int(m[3]), int(m[4]))) for m in matches if m]
        found = ClassList(*zip(*coloured))
    elif file.name.lower() == _FILES[0] and any(re.search("[:,]", name) for name in found.names):
        location.ledger.leave(file, "not each of its lines is NAME:RED,GREEN,BLUE")
        return ClassList()
    location.ledger.use(file)
    is_repeated = any(len(set(each)) < len(each) for each in found)
    if is_repeated or any(max(colour) > 255 for colour in found.colours):
        raise InputError(f"{file}: should give each class its own name, and colour if any.")
    return found
