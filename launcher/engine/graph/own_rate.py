"""The learning rate of a model that brings its own `optimizer()`."""

import copy

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.config.recipes import Phase, Schedule
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.engine.graph.own_optimizer import optimizer_of
from launcher.models.base.experiment import Experiment, has_own_optimizer

_VARIABLE = "learning_rate"


def base_rate(model: Experiment, phase: Phase, schedule: Schedule, was_set: bool) -> float | None:
    """Give the rate that `schedule` varies in `phase`.

    None if the model's optimiser is left to keep its own.

    `was_set` says whether an earlier phase has set the rate, which must then be set back.
    """
    configured = phase.learning_rate or model.settings.learning_rate
    if not has_own_optimizer(type(model)):
        return configured
    is_constant = schedule == Schedule()
    if phase.learning_rate is None and "learning_rate" not in model.settings.model_fields_set:
        return None if is_constant and not was_set else _own_rate(model)
    if phase.learning_rate is None:
        own = _first_rate(model)
        if is_constant and own is None and _reads_the_setting(model):
            return None
        if own not in (None, configured) and not was_set:
            log.info(
                "model.learning_rate %g replaces the optimiser's own %g. Set it to null to keep "
                "that.",
                configured,
                own,
            )
    return configured


def _own_rate(model: Experiment) -> float:
    if (rate := _first_rate(model)) is None:
        raise InputError(
            "trainer.schedule and the rates of trainer.phases need "
            f"{type(model).__name__}.optimizer() to make a variable called {_VARIABLE}. Add it, "
            "or leave those keys out."
        )
    return rate


def _first_rate(model: Experiment) -> float | None:
    """Give the first value of the variable learning_rate, if `optimizer()` makes one."""
    with tf.Graph().as_default():
        tfv1.train.get_or_create_global_step()
        optimizer_of(model)
        found = [variable for variable in tfv1.global_variables() if variable.op.name == _VARIABLE]
        if not found:
            return None
        with tfv1.Session(config=model.devices.session_config()) as session:
            session.run(tfv1.global_variables_initializer())
            return float(str(session.run(found[0])))  # 0.01, and not the float32's 0.009999999776


def _reads_the_setting(model: Experiment) -> bool:
    """Tell whether `optimizer()` takes model.learning_rate by itself."""
    read: set[str] = set()

    class Watched:
        def __getattr__(self, name: str) -> object:
            read.add(name)
            return getattr(model.settings, name)

    probe = copy.copy(model)
    probe.config = model.config.replace(model=Watched())
    _first_rate(probe)
    return "learning_rate" in read
