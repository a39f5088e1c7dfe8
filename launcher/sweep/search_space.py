"""The trials of a sweep: a grid, seeded random draws, and seeds."""

import dataclasses
import itertools
import math
import random
import re
from collections.abc import Callable, Sequence

from launcher.core.arrays import digest
from launcher.core.errors import InputError

SEED, FOLD = "trainer.seed", "dataset.fold"

_MAX_TRIALS = 10_000
_MAX_NAME_LENGTH = 100
_DISTRIBUTION = re.compile(r"(uniform|loguniform|int|choice)\((.*)\)")


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    values: tuple[tuple[str, str], ...]  # keys and values as for --set, without the seed
    seed: str | None

    @property
    def compared(self) -> tuple[tuple[str, str], ...]:
        """The values that the ranking compares. It averages over seeds and folds."""
        return tuple(pair for pair in self.values if pair[0] != FOLD)

    @property
    def assignments(self) -> list[str]:
        """The trial's values and its seed, each as KEY=VALUE for --set."""
        assignments = [f"{key}={value}" for key, value in self.values]
        if self.seed is not None:
            assignments.append(f"{SEED}={self.seed}")
        return assignments

    @property
    def name(self) -> str:
        """The trial's folder name. It depends only on the values, so a wider sweep reuses it."""
        readable = ",".join(re.sub(r"^[^=]*\.", "", text) for text in self.assignments)
        safe = re.sub(r"[^\w.,=+-]+", "_", readable, flags=re.ASCII)[:_MAX_NAME_LENGTH]
        if safe == readable and safe == safe.lower():
            return safe
        return f"{safe}-{digest(*self.assignments)[:8]}"


def trials(
    grid: Sequence[str], drawn: Sequence[str], count: int | None, seed: int, seeds: str | None
) -> list[Trial]:
    """Return a trial for each combination of grid point, random draw and seed, without repeats.

    Args:
        grid: The values of --grid, each KEY=A,B.
        drawn: The values of --random, each KEY=DISTRIBUTION.
        count: The number of random draws.
        seed: The seed of those draws.
        seeds: The comma-separated values of trainer.seed, or None to leave it as configured.
    """
    if bool(drawn) != bool(count):
        raise InputError("--random and --trials go together. Give both, or neither.")
    grid_pairs = [_pair(text, "--grid") for text in grid]
    random_pairs = [_pair(text, "--random") for text in drawn]
    axes = [(key, _items(text, f"--grid {key}")) for key, text in grid_pairs]
    samplers = [(key, _sampler(key, text, seed)) for key, text in random_pairs]
    keys = [key for key, _ in (*axes, *samplers)]
    if seeds is not None:
        keys.append(SEED)
    if not keys:
        raise InputError("A sweep needs --grid, --random or --seeds, or dataset.folds.")
    repeated = [key for key in keys if keys.count(key) > 1]
    if repeated:
        raise InputError(f"{repeated[0]} is swept twice. Keep one.")
    all_seeds: Sequence[str | None] = (
        _items(seeds, "--seeds") if seeds is not None else dict(axes).get(SEED) or [None]
    )
    points = [[(key, value) for value in values] for key, values in axes if key != SEED]
    if math.prod(map(len, points)) * (count or 1) * len(all_seeds) > _MAX_TRIALS:
        raise InputError(
            f"The sweep has more than {_MAX_TRIALS:,} trials. Narrow --grid, --trials or --seeds."
        )
    draws = [tuple((key, sample()) for key, sample in samplers) for _ in range(count or 1)]
    combinations = (
        Trial(point + draw, trial_seed)
        for draw in draws
        for point in itertools.product(*points)
        for trial_seed in all_seeds
    )
    return list(dict.fromkeys(combinations))


def _pair(text: str, flag: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"{flag} {text}: write it as KEY=VALUES, such as model.depth=18,50.")
    return key, value


def _items(text: str, where: str) -> list[str]:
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
    return [item.strip() for item in items]


def _sampler(key: str, text: str, seed: int) -> Callable[[], str]:
    """Return a function that draws the key's next value from the distribution in `text`.

    Each key has its own generator. Only random() is used, which every Python version repeats.
    """
    rng, match = random.Random(f"{seed} {key}"), _DISTRIBUTION.fullmatch(text)
    try:
        if not match:
            raise ValueError
        kind, items = match[1], _items(match[2], f"--random {key}")
        if kind == "choice":
            return lambda: items[int(rng.random() * len(items))]
        low, high = map(int if kind == "int" else float, items)
        if not -math.inf < low <= high < math.inf:
            raise ValueError
        if kind == "int":
            return lambda: str(low + int(rng.random() * (high - low + 1)))
        to_scale, from_scale = (math.log, math.exp) if kind == "loguniform" else (float, float)
        start, length = to_scale(low), to_scale(high) - to_scale(low)
        return lambda: f"{from_scale(start + length * rng.random()):.4g}"
    except ValueError:
        raise InputError(
            f"--random {key}={text}: should be uniform(LOW,HIGH), loguniform(LOW,HIGH) above 0, "
            "int(LOW,HIGH) or choice(A,B,...)."
        ) from None
