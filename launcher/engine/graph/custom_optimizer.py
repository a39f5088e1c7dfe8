"""A model's custom optimiser, of TensorFlow 1, tensorpack or Keras, and its learning rate."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack import ModelDesc

from launcher.compat.keras_internals import as_keras_variable, is_of_keras, variable_maker
from launcher.compat.tensorflow_internals import comparing_elements
from launcher.compat.tensorpack_internals import computes_own_gradients, forget_optimizer
from launcher.config.trainer import Phase, Schedule, TrainerSettings
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.variables import OPTIMIZER, OPTIMIZER_STATE, is_model_variable
from launcher.engine.graph.optimizer import clipped
from launcher.models.base.experiment import Experiment, has_custom_optimizer

_RATE = "learning_rate"
# These keys of `trainer` have no effect on a custom optimiser.
_IDLE_KEYS = (
    "optimizer",
    "momentum",
    "beta2",
    "epsilon",
    "weight_decay",
    "weight_decay_by_pattern",
    "learning_rate_multipliers",
    "base_batch_size",
    "precision",
)

_VARIABLE = "learning_rate"


class CustomOptimizer:
    """Applies a user's optimiser to the saved copy of the variables.

    Args:
        settings: The config's `trainer`.
        optimizer: What the user gave.
        scope: The start of the names of its state.
        origin: Where it came from, for messages.
    """

    loss_scale = 1.0

    def __init__(self, settings: TrainerSettings, optimizer: Any, scope: str, origin: str) -> None:
        self._settings, self._optimizer, self._scope = settings, optimizer, scope
        self.compute_gradients: Callable[..., Any] | None = None  # if it has a way of its own
        if isinstance(optimizer, tfv1.train.Optimizer):
            if computes_own_gradients(optimizer):
                self.compute_gradients = optimizer.compute_gradients
        else:
            _check_keras_optimizer(optimizer, origin)

    def apply(
        self,
        gradients: Sequence[tf.Tensor],
        variables: Sequence[tf.Variable],
        afterwards: Callable[[], tf.Operation],
    ) -> tf.Operation:
        """Update `variables` by `gradients`, then run `afterwards`."""
        with _noting_state(), scoped(self._scope):
            gradients = list(clipped(gradients, self._settings))
            if hasattr(self._optimizer, "update_step"):
                step = self._apply_as_a_function(gradients, list(variables))
            else:
                step = self._optimizer.apply_gradients(list(zip(gradients, variables)))
        with tf.control_dependencies([step]):
            return afterwards()

    def _apply_as_a_function(
        self, gradients: list[tf.Tensor], variables: list[tf.Variable]
    ) -> tf.Operation:
        """Keras's optimisers return no op, and count on the order that a tf.function keeps."""
        with tf.init_scope(), _keras_variables_in(self._scope):
            if any(kind.__module__.startswith("keras.") for kind in type(self._optimizer).__mro__):
                variables = list(map(as_keras_variable, variables))
            self._optimizer.build(variables)

        @tf.function(autograph=False)
        def update(gradients: list[tf.Tensor]) -> tf.Tensor:
            with comparing_elements():
                self._optimizer.apply_gradients(zip(gradients, variables))
            return tf.constant(True)

        return update(gradients).op


def optimizer_of(model: Experiment, scope: str = OPTIMIZER) -> Any:
    """Make the model's own optimiser, anew, in the default graph.

    The variables that a model's code makes keep their names, and are shared by all its optimisers.
    So is a Keras optimiser's rate, as learning_rate. The rest of its state goes under `scope`.
    """
    forget_optimizer(model)
    is_overridden = type(model).get_optimizer is not ModelDesc.get_optimizer
    root = tfv1.VariableScope(tfv1.AUTO_REUSE)
    with (
        _noting_state(),
        tfv1.variable_scope(root, auxiliary_name_scope=False),
        _keras_variables_in(scope, shares_rate=True),
    ):
        return model.get_optimizer() if is_overridden else model.optimizer()


def made_by(make: Callable[[], Any], scope: str) -> Any:
    """Call a function that makes an optimiser, with all of its variables under `scope`."""
    with scoped(scope), _keras_variables_in(scope):
        return make()


def refuse_idle_keys(settings: TrainerSettings, reason: str) -> None:
    """Raise `InputError` if a key is set that only the config's optimiser reads."""
    for key in _IDLE_KEYS:
        if getattr(settings, key) != TrainerSettings.model_fields[key].default:
            raise InputError(f"trainer.{key} has no effect on {reason}. Remove one of them.")
    for index, phase in enumerate(settings.phases):
        for key in ("optimizer", "weight_decay"):
            if getattr(phase, key):
                raise InputError(
                    f"trainer.phases.{index}.{key} has no effect on {reason}. Remove one of them."
                )


def model_variables() -> list[tf.Variable]:
    """Return the default graph's saved variables that are the model's, and no optimiser's."""
    extra = tfv1.get_collection(OPTIMIZER_STATE)
    named = ((variable.op.name, variable) for variable in tfv1.global_variables())
    return [variable for name, variable in named if is_model_variable(name) and name not in extra]


@contextlib.contextmanager
def scoped(scope: str) -> Iterator[None]:
    """Put the variables and the ops of the block under `scope`, from within any tower."""
    variables = tfv1.VariableScope(False, scope.rstrip("/"))
    with tfv1.variable_scope(variables, auxiliary_name_scope=False), tfv1.name_scope(scope):
        yield


def _check_keras_optimizer(optimizer: Any, origin: str) -> None:
    kind = type(optimizer)
    if not (any(map(is_of_keras, kind.__mro__)) and hasattr(optimizer, "apply_gradients")):
        raise InputError(
            f"{origin} gives a {kind.__name__}. Give a tf.compat.v1.train.Optimizer or a Keras "
            "optimiser."
        )
    if "LossScale" in kind.__name__ or getattr(optimizer, "loss_scale_factor", None):
        raise InputError(
            f"{origin}: Keras's loss scaling is not applied. Leave it out; the config's optimiser "
            "scales the loss under trainer.precision=float16."
        )
    if getattr(optimizer, "use_ema", False):
        raise InputError(
            f"{origin}: the averages of use_ema would never be evaluated. Set "
            "trainer.moving_average_decay in its place."
        )
    for name in ("compute_gradients", "_compute_gradients", "get_gradients", "minimize"):
        if hasattr(kind, name) and not is_of_keras(getattr(kind, name)):
            raise InputError(
                f"{origin}: {kind.__name__}.{name} would never be called. Change the gradients in "
                "apply_gradients, or derive from tf.compat.v1.train.Optimizer."
            )


@contextlib.contextmanager
def _noting_state() -> Iterator[None]:
    """Mark the variables that the block makes as no weights, whatever their names."""
    graph = _outermost_graph()
    before = len(graph.get_collection(tfv1.GraphKeys.GLOBAL_VARIABLES))
    yield
    for variable in graph.get_collection(tfv1.GraphKeys.GLOBAL_VARIABLES)[before:]:
        if is_model_variable(variable.op.name):
            graph.add_to_collection(OPTIMIZER_STATE, variable.op.name)


def _outermost_graph() -> tf.Graph:
    with tf.init_scope():
        return tfv1.get_default_graph()


def _keras_variables_in(
    scope: str, shares_rate: bool = False
) -> contextlib.AbstractContextManager[None]:
    def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        if variable_maker() in (None, "get_variable"):
            return next_creator(**arguments)
        is_rate = shares_rate and arguments.get("name") == _RATE
        if is_rate and (made := tfv1.global_variables(f"{_RATE}:0")):
            return made[0]
        with tfv1.name_scope(None if is_rate else scope):
            return next_creator(**arguments)

    return tf.variable_creator_scope(create)


def base_rate(model: Experiment, phase: Phase, schedule: Schedule, was_set: bool) -> float | None:
    """Return the rate that `schedule` varies in `phase`.

    None if the model's optimiser is left to keep its own.

    `was_set` says whether an earlier phase has set the rate, which must then be set back.
    """
    configured = phase.learning_rate or model.settings.learning_rate
    if not has_custom_optimizer(type(model)):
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
    """Return the first value of the variable learning_rate, if `optimizer()` makes one."""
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
    """Return whether `optimizer()` takes model.learning_rate by itself."""
    read: set[str] = set()

    class Watched:
        def __getattr__(self, name: str) -> object:
            read.add(name)
            return getattr(model.settings, name)

    probe = copy.copy(model)
    probe.config = model.config.replace(model=Watched())
    _first_rate(probe)
    return "learning_rate" in read
