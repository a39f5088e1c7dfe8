"""Parses the XML of annotations, without ever expanding an entity."""

import contextlib
import re
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from launcher.core.errors import InputError
from launcher.core.files import read_text
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.box_formats import annotations

LINE = "(line)"  # the attribute that says where an element starts

_MOST_BYTES = 16 << 20
_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""")


def _text(file: Path, most_bytes: int) -> str:
    """Return a file's text. An encoding that it declares holds, unless that is a kind of UTF."""
    declared = _ENCODING.match(annotations.ends_of(file, 256))
    encoding = declared[1].decode() if declared else "utf"
    if not encoding.lower().startswith("utf") and walk.size_of(file) <= most_bytes:
        with contextlib.suppress(LookupError, ValueError):  # It was saved again in another.
            return file.read_bytes().decode(encoding)
    return read_text(file, most_bytes)


def parse_xml(file: Path, most_bytes: int = _MOST_BYTES) -> Element:
    """Return the file's root, in which each element has the attribute `LINE`."""
    parser, builder = expat.ParserCreate(), TreeBuilder()

    def refuse_entity(name: str, *_: object) -> None:
        raise InputError(
            f"{file}, line {parser.CurrentLineNumber}: has the XML entity {name[:40]}, and those "
            "are never expanded. Write its text in its place."
        )

    def start(tag: str, attributes: dict[str, str]) -> None:
        builder.start(tag, attributes | {LINE: str(parser.CurrentLineNumber)})

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    text = _text(file, most_bytes)
    try:
        parser.Parse(text.lstrip() if text.lstrip().startswith("<?xml") else text, True)
    except expat.ExpatError as error:
        raise InputError(
            f"{file}, line {error.lineno}: is not valid XML ({expat.ErrorString(error.code)}). "
            "Correct or remove the file."
        ) from None
    return builder.close()
