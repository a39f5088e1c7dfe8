"""The base class of every config section, which reads each value by its field's declared type.

A key may have an alias. Aliases are renamed before the layers are merged, so the resolved config,
config.json and the `config` command know only the key's real name.
"""

import dataclasses
import re
import typing
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from launcher.config.trees import Tree
from launcher.core.environment import BucketUrl, HubName, Place, is_url, place_of
from launcher.core.errors import InputError
from launcher.core.paths import BucketPath, as_path

# In a field's type, this is None. It marks a key that is filled from the data before the model is
# constructed, so that mypy lets the model read it without a check.
if typing.TYPE_CHECKING:
    FromData = Any
else:
    FromData = None

Count = Annotated[int, Field(ge=1, le=2**53)]
Natural = Annotated[int, Field(ge=0, le=2**53)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

# Put this in a field's `Annotated` if the value may change when a run is resumed.
MUTABLE_ON_RESUME = "mutable on resume"
# Put this there if a run that starts from --load does not take the value from those weights.
NOT_LOADED = "not loaded"
# Put this there if evaluation never reads the value, so that earlier scores outlast its change.
TRAINING_ONLY = "training only"

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,30}(?<!_)")
_DECIMAL = re.compile(r"[-+]?([0-9]{1,40}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


# Several experiments each declare these keys, so their aliases go by the field's name.
_EXPERIMENT_ALIASES = {
    "colour_jitter": "color_jitter",
    "crop_share": "crop_fraction",
    "num_hiddens": "width",
    "num_labels": "num_classes",
    "num_residual_hiddens": "residual_width",
    "reach": "kernel_radius",
}


@dataclasses.dataclass(frozen=True)
class RawValue:
    """A value as the user wrote it.

    Only its field's type can tell whether `010` is a number or a name.
    """

    text: str
    quoted: bool
    origin: str  # "x.yaml, line 3", or "--set"
    folder: Path  # what a relative path is relative to

    def guess(self) -> Any:
        """Return the value as a number, a boolean or text, for a field that allows several."""
        return self.text if self.quoted else _number_or_bool(self.text)


DataPath = Annotated[Path, BucketPath]  # on a disk, or in a bucket


class Settings(pydantic.BaseModel):
    """A config section, which is frozen and refuses unknown keys.

    Declare each key as a typed field with a default, and document it in a string on the next line.
    """

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _read_by_type(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if value is None and isinstance(annotation, type) and issubclass(annotation, Settings):
            return {}  # an empty section
        return _read(value, leaves(annotation))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied. They are not validated."""
        return self.model_copy(update=changes)


def leaves(annotation: Any) -> set[Any]:
    """Return the plain types and literal values inside an annotation."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return set(arguments)
    if origin is Annotated:
        return leaves(arguments[0]) | ({BucketPath} if BucketPath in arguments else set())
    if origin is dict:
        return leaves(arguments[1])
    return set().union(*map(leaves, arguments)) if arguments else {annotation}


def section_in(annotation: Any) -> type[Settings] | None:
    """Return the settings class that a field holds, alone or in a list or a mapping, if any."""
    return next(
        (
            leaf
            for leaf in leaves(annotation)
            if isinstance(leaf, type) and issubclass(leaf, Settings)
        ),
        None,
    )


def origin_note(value: Any) -> str:
    """Return " (x.yaml, line 3)" for the first RawValue in `value`, or "" if it holds none."""
    if isinstance(value, RawValue):
        return f" ({value.origin})"
    if isinstance(value, dict):
        value = list(value.values())
    notes = map(origin_note, value) if isinstance(value, list) else ()
    return next((note for note in notes if note), "")


def _read(value: Any, kinds: set[Any]) -> Any:
    """Convert the RawValues in `value` for a field whose `leaves` are `kinds`."""
    if isinstance(value, list | tuple):
        return [_read(item, kinds) for item in value]
    if isinstance(value, dict):
        nested = any(section_in(kind) for kind in kinds)
        return value if nested else {name: _read(item, kinds) for name, item in value.items()}
    if HubName in kinds and isinstance(value, RawValue | str):
        text = value.text if isinstance(value, RawValue) else value
        if text.startswith("hf:"):
            return text
    if Path in kinds and isinstance(value, RawValue | str | Path):
        found = _read_path(value, takes_urls=bool({BucketUrl, BucketPath} & kinds))
        return found if BucketUrl in kinds else as_path(found)
    if isinstance(value, RawValue):
        value = _interpret(value, kinds)
    if isinstance(value, bool) and kinds & {int, float} and bool not in kinds:
        raise ValueError("should be a number")
    return value


def _read_path(value: RawValue | str | Path, takes_urls: bool) -> Place:
    """Make a path absolute. One from a file is relative to that file."""
    folder, text = (
        (value.folder, value.text) if isinstance(value, RawValue) else (Path(), str(value))
    )
    if not text.strip() or "\0" in text:
        raise ValueError("is not a path")
    if is_url(text) and not takes_urls:
        raise ValueError("should be a local path, and not a URL")
    if is_url(text):
        return place_of(text, "The config's")
    if "\\" in text and not (folder / text).exists():  # It was written on Windows.
        text = text.replace("\\", "/")
    if text == "~" or text.startswith("~/"):
        return (folder / Path(text).expanduser()).absolute()
    return (folder / text).absolute()


def _interpret(raw: RawValue, kinds: set[Any]) -> Any:
    choice = raw.text.strip().lower()
    if choice in kinds:
        return choice
    if str in kinds and not kinds & {int, float, bool}:
        return raw.text
    if kinds & {str, Any, dict, list}:
        return raw.guess()
    return _number_or_bool(raw.text.strip())


def _number_or_bool(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text) if _DECIMAL.fullmatch(text) else _BOOLEANS.get(text.lower(), text)


@dataclasses.dataclass(frozen=True)
class Alias:
    """Put this in a field's `Annotated` to accept `name` in place of the field's own name."""

    name: str


def aliases_of(section: type[Settings]) -> dict[str, str]:
    """Map each key of `section` that has an alias to that alias.

    An alias gives way to a real key of the same name, such as `width` in a user's own settings.
    """
    fields = section.model_fields
    taken = {*fields, *(field.alias for field in fields.values())}
    aliases = {}
    for key, field in fields.items():
        declared = [marker.name for marker in field.metadata if isinstance(marker, Alias)]
        alias = declared[0] if declared else _EXPERIMENT_ALIASES.get(key)
        if alias and alias not in taken:
            aliases[key] = alias
    return aliases


def rename_aliases(section: type[Settings], layer: Tree, prefix: str = "") -> Tree:
    """Return a copy of `layer` in which each alias is replaced by its key's own name.

    Args:
        section: The settings class that the layer is meant for.
        layer: One source of values, such as a file or a single --set.
        prefix: The dotted path to the section, for messages.

    Raises:
        InputError: The layer gives a key under both of its names.
    """
    renamed = dict(layer)
    for key, alias in aliases_of(section).items():
        if alias not in renamed:
            continue
        value = renamed.pop(alias)
        if key in renamed:
            raise InputError(
                f"{prefix}{alias}{origin_note(value)} is an alias of {prefix}{key}, and both are "
                "given. Keep one."
            )
        if isinstance(value, RawValue):  # A later error then shows the name that the user wrote.
            value = dataclasses.replace(value, origin=f"{value.origin}, as {alias}")
        renamed[key] = value
    for key, field in section.model_fields.items():
        nested = section_in(field.annotation)
        is_single_section = field.annotation is nested  # and not a list or a mapping of them
        if nested and is_single_section and isinstance(renamed.get(key), dict):
            renamed[key] = rename_aliases(nested, renamed[key], f"{prefix}{key}.")
    return renamed
