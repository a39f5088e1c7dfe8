"""Merges defaults, files and flags into one validated config, and explains its mistakes."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pydantic

from launcher.config.schema import Config, DatasetSettings, ModelSettings
from launcher.config.settings import (
    MUTABLE_ON_RESUME,
    TRAINING_ONLY,
    RawValue,
    Settings,
    aliases_of,
    origin_note,
    rename_aliases,
    section_in,
)
from launcher.config.trees import Tree, flatten, merge
from launcher.core.errors import InputError, listing, suggestion

# A top-level key that starts with one of these only holds YAML anchors or remarks.
_IGNORED_PREFIXES = ("x-", "_", ".", "$schema")
SEARCH_SPACE = "sweep"  # the top-level key that only the command `sweep` reads

# These replace pydantic's wording, by its error type.
_PROBLEMS = {
    "model_type": "should be a section of keys",
    "dict_type": "should be a section of keys",
    "tuple_type": "should be a list, such as [a, b]",
    "list_type": "should be a list, such as [a, b]",
}


class _RateIsOptional(Settings):
    """Stores an unset learning_rate as null, for a model whose own optimiser has a rate."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_null(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("learning_rate") is None:
            return {name: value for name, value in values.items() if name != "learning_rate"}
        return values

    @pydantic.field_serializer("learning_rate", check_fields=False)
    def _write_null(self, rate: float) -> float | None:
        return rate if "learning_rate" in self.model_fields_set else None


@functools.cache
def config_class(
    dataset: type[DatasetSettings], model: type[ModelSettings], own_rate: bool = False
) -> type[Config]:
    """Return the schema of an experiment's whole config.

    Args:
        dataset: The class of the `dataset` section.
        model: The class of the `model` section.
        own_rate: Whether the model's own optimiser has a rate, so that learning_rate may be null.
    """
    if own_rate:
        model = type(model.__name__, (model, _RateIsOptional), {"__module__": model.__module__})
    return pydantic.create_model(
        "Config", __base__=Config, dataset=(dataset, ...), model=(model, ...)
    )


def resolve(schema: type[Config], layers: Iterable[Tree]) -> Config:
    """Merge `layers`, each overriding those before it, and validate the result against `schema`.

    Raises:
        InputError: A key or a value is wrong. The message lists all such mistakes.
    """
    tree = merge_layers(schema, layers)
    try:
        return schema.model_validate(tree)
    except pydantic.ValidationError as error:
        raise InputError(describe_mistakes(schema, tree, error)) from None


def merge_layers(schema: type[Config], layers: Iterable[Tree]) -> Tree:
    """Merge `layers` into one tree without aliases. Its values are not validated yet."""
    tree: Tree = {"dataset": {}, "model": {}, "trainer": {}}
    for layer in layers:
        sections = {
            name: value
            for name, value in rename_aliases(schema, layer).items()
            if not name.startswith(_IGNORED_PREFIXES)
            and name != SEARCH_SPACE
            and not (value is None and name in tree)  # A null section changes nothing.
        }
        tree = merge(merge(tree, _keys_reset_by(layer)), sections)
    return tree


def _keys_reset_by(layer: Tree) -> Tree:
    """Return nulls for the keys of earlier layers that `layer` supersedes without naming them."""
    reset: Tree = {}
    dataset, trainer = layer.get("dataset"), layer.get("trainer")
    if isinstance(dataset, dict) and (dataset.get("name") or dataset.get("path")):
        reset["dataset"] = {"name": None, "path": None, "more_paths": []}  # It replaces all data.
    if isinstance(trainer, dict) and isinstance(trainer.get("phases"), list) and trainer["phases"]:
        reset["trainer"] = {"max_epochs": None}  # The phases give the run's length.
    return reset


def result_affecting_values(config: Config) -> dict[str, Any]:
    """Return the values that decide a run's result, by dotted key."""
    mutable = tuple(f"{key}." for key in _mutable_keys(type(config)))
    return {
        key: value
        for key, value in flatten(config.model_dump(mode="json")).items()
        if not f"{key}.".startswith(mutable)
    }


def keys_of_the_machine(config: Config) -> list[str]:
    """Return the dotted keys that say where the data is and how much memory evaluation may take."""
    keys = [key for key in _mutable_keys(type(config)) if not key.startswith("trainer.")]
    return [*keys, "trainer.eval_batch_size"]


def training_only_keys(config: Config) -> list[str]:
    """Return the dotted keys of `dataset` and `model` that cannot alter what a score means."""
    return [
        f"{section}.{name}"
        for section in ("dataset", "model")
        for name, field in type(getattr(config, section)).model_fields.items()
        if TRAINING_ONLY in field.metadata
    ]


def differences(before: Config, after: Config) -> list[tuple[str, Any, Any]]:
    """Return the name and both values of each changed key that affects a run's result."""
    old, new = result_affecting_values(before), result_affecting_values(after)
    return [
        (name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)
    ]


def _mutable_keys(section: type[Settings], prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of each key, or whole section, that may change on resume."""
    for name, field in section.model_fields.items():
        nested = section_in(field.annotation)
        if MUTABLE_ON_RESUME in field.metadata:
            yield f"{prefix}{name}"
        elif nested:
            yield from _mutable_keys(nested, f"{prefix}{name}.")


class _Location(NamedTuple):
    """Where an error lies in the user's config."""

    path: list[str]
    value: Any
    section: type[Settings]  # the class that holds the last key of `path`

    @property
    def key(self) -> str:
        return ".".join(self.path)


def describe_mistakes(schema: type[Settings], tree: Tree, error: pydantic.ValidationError) -> str:
    """Return one message for all that `error` found when `tree` was validated against `schema`."""
    messages: dict[str, str] = {}
    for detail in error.errors():
        location = _locate(schema, tree, detail)
        if detail["type"] == "value_error" and isinstance(location.value, dict):
            message = _broken_rule(location, detail)
            messages[message] = message
        elif detail["type"] == "extra_forbidden":
            messages.setdefault(location.key, _unknown_key(schema, location))
        else:  # A union reports once for each of its members, and the first is enough.
            messages.setdefault(location.key, _wrong_value(location, detail))
    found = list(messages.values())
    return found[0] if len(found) == 1 else f"{len(found)} mistakes:{listing(found, 100)}"


def _locate(schema: type[Settings], tree: Tree, detail: Any) -> _Location:
    """Follow the error's path as far as `tree` has it; pydantic appends a union's member to it."""
    path: list[str] = []
    value: Any = tree
    section = schema
    for part in detail["loc"]:
        if not _has_item(value, part):
            if detail["type"] == "missing" and isinstance(part, str):
                path.append(part)
            break
        path.append(str(part))
        value = value[part]
        if part in section.model_fields and len(path) < len(detail["loc"]):
            section = section_in(section.model_fields[part].annotation) or section
    return _Location(path, value, section)


def _has_item(container: Any, part: str | int) -> bool:
    if isinstance(container, list):
        return part in range(len(container))
    return isinstance(container, dict) and part in container


def _broken_rule(location: _Location, detail: Any) -> str:
    """Describe a rule about several keys. The trainer's rules name their keys in full."""
    problem = _problem(detail)
    if "trainer." in problem or not location.key:
        return f"{problem}."
    return f"{location.key}: {problem}."


def _unknown_key(schema: type[Settings], location: _Location) -> str:
    """Describe an unknown key, and suggest the same key in another section, or a similar one."""
    *parents, name = location.path
    start = f"{location.key}{origin_note(location.value)}: no such key."
    for section_name, field in schema.model_fields.items():
        section = section_in(field.annotation)
        if section and name in _accepted_names(section):
            return f"{start} Did you mean {section_name}.{name}?"
    prefix = "".join(f"{parent}." for parent in parents)
    advice = suggestion(name, _accepted_names(location.section))
    return f"{start} {advice.replace('Did you mean ', f'Did you mean {prefix}')}"


def _accepted_names(section: type[Settings]) -> list[str]:
    return [*section.model_fields, *aliases_of(section).values()]


def _wrong_value(location: _Location, detail: Any) -> str:
    message = f"{location.key}{origin_note(location.value)}: {_problem(detail)}"
    if isinstance(location.value, RawValue):
        return f"{message}, but is {location.value.text[:80]!r}."
    if location.value is None:
        return f"{message}, but is null."
    return f"{message}."


def _problem(detail: Any) -> str:
    if detail["type"] == "missing":
        return "is missing" if isinstance(detail["loc"][-1], str) else "has too few items"
    original = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    return _PROBLEMS.get(detail["type"], original)
