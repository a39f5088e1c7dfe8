"""Draws from Optuna's tree-structured Parzen estimator."""

import warnings
from collections.abc import Sequence
from typing import Any

from launcher.core.arrays import derive_seed
from launcher.core.errors import InputError
from launcher.core.extras import require_extra
from launcher.sweep.space import Distribution, Space, Values


def check(space: Space) -> None:
    """Raise InputError if TPE cannot search `space` here."""
    if not space.drawn:
        raise InputError("--sampler tpe needs distributions to draw from. Give --random.")
    require_extra("search", "optuna", "--sampler tpe")


def draw(space: Space, earlier: Sequence[Values], scores: Sequence[float]) -> Values:
    """Return the draw after `earlier`. The first of those have `scores`, and the rest still train.

    Each draw has a new study and a seed of its own, so it depends on the arguments alone.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = derive_seed("tpe", space.random_seed, len(earlier)) % 2**32
    ranges = {key: _for_optuna(distribution) for key, distribution in space.drawn.items()}
    with warnings.catch_warnings(action="ignore"):  # of options that Optuna 4 calls experimental
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=0, seed=seed, multivariate=True, constant_liar=True
        )
    study, running = optuna.create_study(sampler=sampler), optuna.trial.TrialState.RUNNING
    for values in earlier:
        given = {key: _value(space.drawn[key], text) for key, text in values}
        study.add_trial(optuna.create_trial(state=running, params=given, distributions=ranges))
    for number, score in enumerate(scores):
        study.tell(number, score)
    found = study.ask(ranges).params
    return tuple((key, distribution.text(found[key])) for key, distribution in space.drawn.items())


def _for_optuna(own: Distribution) -> Any:
    from optuna import distributions

    if own.choices:
        return distributions.CategoricalDistribution(own.choices)
    if own.kind == "int":
        return distributions.IntDistribution(int(own.low), int(own.high))
    return distributions.FloatDistribution(own.low, own.high, log=own.kind == "loguniform")


def _value(own: Distribution, text: str) -> float | str:
    """Read a drawn value, which its rounding may have taken past the range's end."""
    if own.choices:
        return text
    return int(text) if own.kind == "int" else min(max(float(text), own.low), own.high)
