"""A search space, as flags and config files give it, and the trials in it."""

import dataclasses
import functools
import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from launcher.config.settings import RawValue, Settings, aliases_of, leaves, section_in
from launcher.core.arrays import digest
from launcher.core.environment import is_url
from launcher.core.errors import InputError

SEED, FOLD = "trainer.seed", "dataset.fold"

Values = tuple[tuple[str, str], ...]  # keys and values, as for --set

_MAX_TRIALS = 10_000
_MAX_NAME_LENGTH = 100
_DISTRIBUTION = re.compile(r"(uniform|loguniform|int|choice)\((.*)\)")
_EDGE = 1e-3  # the quantile that stands for the end of a range, which a key may exclude


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    values: Values  # without the seed
    seed: str | None

    @property
    def candidate(self) -> Values:
        """The values that the sweep compares. It averages over seeds and folds."""
        return tuple(pair for pair in self.values if pair[0] != FOLD)

    @property
    def assignments(self) -> list[str]:
        """The trial's values and its seed, each as KEY=VALUE for --set."""
        assignments = [f"{key}={value}" for key, value in self.values]
        if self.seed is not None:
            assignments.append(f"{SEED}={self.seed}")
        return assignments

    @functools.cached_property
    def name(self) -> str:
        """The trial's folder name. It depends only on the values, so a wider sweep reuses it."""
        readable = ",".join(re.sub(r"^[^=]*\.", "", text) for text in self.assignments)
        safe = re.sub(r"[^\w.,=+-]+", "_", readable, flags=re.ASCII)[:_MAX_NAME_LENGTH]
        if safe == readable and safe == safe.lower():
            return safe
        return f"{safe}-{digest(*self.assignments)[:8]}"


@dataclasses.dataclass(frozen=True)
class Distribution:
    """What a key's values are drawn from: a range with both ends, or `choices`."""

    kind: str
    low: float = 0
    high: float = 0
    choices: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str, where: str) -> Self:
        try:
            if not (match := _DISTRIBUTION.fullmatch(text)):
                raise ValueError
            kind, items = match[1], _items(match[2], where)
            if kind == "choice":
                return cls(kind, choices=items)
            low, high = map(int if kind == "int" else float, items)
            if not (0 if kind == "loguniform" else -math.inf) < low <= high < math.inf:
                raise ValueError
            return cls(kind, low, high)
        except ValueError:
            raise InputError(
                f"{where}={text}: should be uniform(LOW,HIGH), loguniform(LOW,HIGH) above 0, "
                "int(LOW,HIGH) or choice(A,B,...)."
            ) from None

    def at(self, quantile: float) -> str:
        """Return the value at a quantile from 0 to below 1."""
        if self.choices:
            return self.choices[int(quantile * len(self.choices))]
        if self.kind == "int":
            return str(self.low + int(quantile * (self.high - self.low + 1)))
        if self.kind == "uniform":
            return self.text(self.low + (self.high - self.low) * quantile)
        start = math.log(self.low)
        return self.text(math.exp(start + (math.log(self.high) - start) * quantile))

    def text(self, value: float | str) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    def extremes(self) -> Sequence[str]:
        return self.choices or (self.at(_EDGE), self.at(1 - _EDGE))


@dataclasses.dataclass(frozen=True)
class Space:
    """The trials are each of `count` draws, at each point of the grid, with each seed."""

    grid: dict[str, tuple[str, ...]]
    drawn: dict[str, Distribution]
    count: int = 1
    random_seed: int = 0
    seeds: tuple[str | None, ...] = (None,)

    @property
    def candidates_per_draw(self) -> int:
        return math.prod(len(values) for key, values in self.grid.items() if key != FOLD)

    def trials(self, draw: Values) -> list[Trial]:
        axes = ([(key, value) for value in values] for key, values in self.grid.items())
        points = itertools.product(*axes)
        return [Trial(point + draw, seed) for point in points for seed in self.seeds]

    def random_draws(self) -> list[Values]:
        """Each key has its own generator. Every Python version repeats random()."""
        generators = {key: random.Random(f"{self.random_seed} {key}") for key in self.drawn}
        return [
            tuple((key, self.drawn[key].at(rng.random())) for key, rng in generators.items())
            for _ in range(self.count)
        ]

    def extreme_draws(self) -> list[Values]:
        """Return a few draws that between them have each choice, and both ends of each range."""
        ends = {key: distribution.extremes() for key, distribution in self.drawn.items()}
        return [
            tuple((key, values[index % len(values)]) for key, values in ends.items())
            for index in range(max(map(len, ends.values()), default=0))
        ]


@dataclasses.dataclass(frozen=True)
class SpaceFlags:
    """The flags that give a space, each under its flag's name."""

    grid: Sequence[str] = ()
    random: Sequence[str] = ()
    trials: int | None = None
    random_seed: int = 0
    seeds: str | None = None

    def read(self, in_file: dict[str, Any] | None = None, folds: int | None = None) -> Space:
        """Return the space. A flag replaces the same key of what `read_section` gave."""
        pairs = [_pair(text, "--grid") for text in self.grid]
        given: list[Any] = [(key, _items(text, f"--grid {key}")) for key, text in pairs]
        pairs = [_pair(text, "--random") for text in self.random]
        given += [(key, Distribution.parse(text, f"--random {key}")) for key, text in pairs]
        if self.seeds is not None:
            given.append((SEED, _items(self.seeds, "--seeds")))
        keys = [key for key, _ in given]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"{repeated[0]} is swept twice. Keep one.")
        axes = (in_file or {}) | dict(given)
        if "dataset.folds" in axes:
            raise InputError(
                "dataset.folds cannot be swept. Set it, and the sweep runs every fold."
            )
        if folds:
            axes.setdefault(FOLD, tuple(map(str, range(folds))))
        if not axes:
            raise InputError(
                "A sweep needs --grid, --random or --seeds, or in its config a section sweep or "
                "dataset.folds."
            )
        drawn = {key: axis for key, axis in axes.items() if isinstance(axis, Distribution)}
        grid = {key: tuple(dict.fromkeys(axis)) for key, axis in axes.items() if key not in drawn}
        if bool(drawn) != bool(self.trials):
            raise InputError(
                "--trials counts the draws of --random, or of the config's distributions. Give "
                "both, or neither."
            )
        if math.prod(map(len, grid.values())) * (self.trials or 1) > _MAX_TRIALS:
            raise InputError(
                f"The sweep has more than {_MAX_TRIALS:,} trials. Narrow --grid, --trials or "
                "--seeds."
            )
        seeds = grid.pop(SEED, (None,))
        return Space(grid, drawn, self.trials or 1, self.random_seed, seeds)


def read_section(section: Any, schema: type[Settings]) -> dict[str, Any]:
    """Return the values or the `Distribution` of each key in a config's section `sweep`."""
    if not isinstance(section, dict | None):
        raise InputError("The config's sweep should be a section, with the keys to search.")
    axes: dict[str, Any] = {}
    for key, value in _dotted(section or {}):
        if key in axes:
            raise InputError(f"{key} is swept twice. Keep one.")
        is_path = Path in _kinds_of(schema, key)
        if isinstance(value, RawValue):
            found = Distribution.parse(value.text.strip(), f"{value.origin}: {key}")
            choices = (dataclasses.replace(value, text=text) for text in found.choices)
            axes[key] = found
            if is_path:
                axes[key] = Distribution(found.kind, choices=tuple(map(_beside_its_file, choices)))
        elif value:
            axes[key] = tuple(_as_text(item, is_path) for item in value)
        else:
            raise InputError(
                f"sweep.{key}: is empty. Give a list of values, or a distribution such as "
                "uniform(0,1)."
            )
    return axes


def _dotted(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if value and isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _kinds_of(schema: type[Settings], key: str) -> set[Any]:
    """Return the plain types that a dotted key takes, or none if it is unknown."""
    section, annotation = schema, None
    for part in key.split("."):
        own_names = {alias: name for name, alias in aliases_of(section).items()}
        if field := section.model_fields.get(own_names.get(part, part)):
            annotation = field.annotation
            section = section_in(annotation) or section
    return leaves(annotation)


def _as_text(value: Any, is_path: bool) -> str:
    """Spell a file's value for --set."""
    if isinstance(value, list):
        return f"[{', '.join(_as_text(item, is_path) for item in value)}]"
    if isinstance(value, dict):
        items = (f"{json.dumps(key)}: {_as_text(value[key], is_path)}" for key in value)
        return f"{{{', '.join(items)}}}"
    if value is None:
        return "null"
    text = _beside_its_file(value) if is_path else value.text
    means_the_same = dataclasses.replace(value, quoted=False).guess() == value.guess()
    is_plain = re.fullmatch(r"[\w./+-]+", text) and text.lower() != "null"
    return (
        text
        if is_plain and (means_the_same or not value.quoted)
        else json.dumps(text, ensure_ascii=False)
    )


def _beside_its_file(path: RawValue) -> str:
    if is_url(path.text) or path.text.startswith(("hf:", "~")) or path.folder == Path.cwd():
        return path.text
    return str(path.folder / path.text)


def _pair(text: str, flag: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"{flag} {text}: write it as KEY=VALUES, such as model.depth=18,50.")
    return key, value


def _items(text: str, where: str) -> tuple[str, ...]:
    """Split `text` at the commas outside brackets and quotes."""
    items, depth = [""], 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text):
        depth += (token in "[{") - (token in "]}")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    if not all(item.strip() for item in items):
        raise InputError(f"{where}: has an empty value. Separate the values with single commas.")
    return tuple(item.strip() for item in items)
