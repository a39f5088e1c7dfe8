"""The update of one replica's weights.

Each replica has all of its own state, so none can race with another.
"""

import contextlib
import re
from collections.abc import Callable, Sequence

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.config.trainer import TrainerSettings
from launcher.core.variables import AVERAGE, matches, plain_name

_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE_IT = 2.0**15, 2000
_SLOTS = {"momentum": 1, "nesterov": 1, "adam": 2, "adamw": 2, "rmsprop": 2}


def state_variable(
    name: str,
    like: tf.Variable | None = None,
    value: float = 0,
    dtype: tf.DType = tf.float32,
    saved: bool = True,
) -> tf.Variable:
    """Make a variable with exactly this name: a scalar, or with the shape and device of `like`."""
    collection = tfv1.GraphKeys.GLOBAL_VARIABLES if saved else tfv1.GraphKeys.LOCAL_VARIABLES
    with (
        tf.init_scope(),
        tfv1.name_scope(None),
        tf.device(like.device) if like is not None else contextlib.nullcontext(),
    ):
        first = tf.constant(value, dtype) if like is None else tf.zeros(like.shape, like.dtype)
        return tfv1.Variable(
            first, trainable=False, collections=[collection], name=name, use_resource=True
        )


class Optimizer:
    """The optimiser that the config describes, for one copy of the variables.

    `replica` is "" for the copy that is saved, and "tower1/" and so on for the others. `scope` is
    the start of its variables' names. `rate_factor` gives the model's own factor on the rate of a
    variable.
    """

    def __init__(
        self,
        settings: TrainerSettings,
        learning_rate: tf.Tensor,
        replica: str,
        scope: str,
        rate_factor: Callable[[str], float],
    ) -> None:
        self._scope, self._rate_factor = scope, rate_factor
        self._settings, self._learning_rate, self._replica = settings, learning_rate, replica
        self._updates = self._variable("updates", dtype=tf.int64)
        self.loss_scale: tf.Variable | float = settings.loss_scale or 1.0
        if settings.precision == "float16" and not settings.loss_scale:
            self.loss_scale = self._variable("loss_scale", value=_FIRST_LOSS_SCALE)
            self._good_steps = self._variable("good_steps", dtype=tf.int64)

    def apply(
        self,
        gradients: Sequence[tf.Tensor],
        variables: Sequence[tf.Variable],
        afterwards: Callable[[], tf.Operation],
    ) -> tf.Operation:
        """Update `variables` by gradients of the scaled loss, then run `afterwards`.

        An overflow skips both.
        """
        names = ("first", "second")[: _SLOTS[self._settings.optimizer]]
        slots = [
            [self._variable(f"{plain_name(variable.name)}/{name}", variable) for name in names]
            for variable in variables
        ]

        def update(gradients: Sequence[tf.Tensor]) -> tf.Operation:
            count = tf.cast(self._updates.assign_add(1), tf.float64)
            powers = [
                tf.cast(beta**count, tf.float32)
                for beta in (self._settings.momentum, self._settings.beta2)
            ]
            # The kernel adds epsilon before the bias correction; the paper, and PyTorch, after it.
            constants = (*powers, self._settings.epsilon * tf.sqrt(1 - powers[1]))
            steps = [
                _constrained(variable, self._update(gradient, variable, own_slots, constants))
                for gradient, variable, own_slots in zip(
                    clipped(gradients, self._settings), variables, slots
                )
            ]
            with tf.control_dependencies([*steps, count]):
                return afterwards()

        if self._settings.precision != "float16":
            return update(gradients)
        unscaled = [gradient / self.loss_scale for gradient in gradients]
        finite = all_finite(unscaled)
        return self._adjust_loss_scale(only_if(finite, lambda: update(unscaled)))

    def _update(
        self,
        gradient: tf.Tensor,
        variable: tf.Variable,
        slots: list[tf.Variable],
        constants: tuple[tf.Tensor, ...],
    ) -> tf.Operation:
        settings, name = self._settings, plain_name(variable.name)
        factor = _first_match(name, settings.learning_rate_multipliers, 1) * self._rate_factor(name)
        rate = self._learning_rate if factor == 1 else self._learning_rate * factor
        patterns = settings.weight_decay_patterns
        decays = matches(name, patterns) if patterns else variable.shape.rank > 1
        usual = settings.weight_decay if decays else 0.0
        decay = _first_match(name, settings.weight_decay_by_pattern, usual)
        handles = [variable.handle, *(slot.handle for slot in slots)]
        with tf.device(variable.device), contextlib.ExitStack() as order:
            if decay and settings.optimizer == "adamw":
                order.enter_context(
                    tf.control_dependencies(
                        [variable.assign_sub(rate * decay * variable, read_value=False)]
                    )
                )
            elif decay:
                gradient += decay * variable
            if settings.optimizer in ("adam", "adamw"):
                names = ("var", "m", "v", "beta1_power", "beta2_power", "epsilon")
                arguments = dict(
                    zip(names, [*handles, *constants]),
                    beta1=settings.momentum,
                    beta2=settings.beta2,
                )
                return tf.raw_ops.ResourceApplyAdam(**arguments, lr=rate, grad=gradient)
            if settings.optimizer == "rmsprop":
                mean_square = slots[1].assign(
                    settings.beta2 * slots[1] + (1 - settings.beta2) * tf.square(gradient)
                )
                gradient /= tf.sqrt(mean_square) + settings.epsilon
            return tf.raw_ops.ResourceApplyMomentum(
                var=handles[0],
                accum=handles[1],
                lr=rate,
                grad=gradient,
                momentum=settings.momentum,
                use_nesterov=settings.optimizer == "nesterov",
            )

    def _adjust_loss_scale(self, updated: tf.Tensor) -> tf.Operation:
        if isinstance(self.loss_scale, float):
            return tf.group(updated)
        good_steps = tf.where(updated, self._good_steps + 1, 0)
        factor = tf.where(updated, tf.where(good_steps < _STEPS_TO_DOUBLE_IT, 1.0, 2.0), 0.5)
        scale = tf.clip_by_value(self.loss_scale * factor, 2.0**-14, 2.0**24)
        return tf.group(
            self.loss_scale.assign(scale), self._good_steps.assign(good_steps % _STEPS_TO_DOUBLE_IT)
        )

    def _variable(
        self,
        name: str,
        like: tf.Variable | None = None,
        value: float = 0,
        dtype: tf.DType = tf.float32,
    ) -> tf.Variable:
        name = self._replica + self._scope + name
        return state_variable(name, like, value, dtype, saved=not self._replica)


class MovingAverages:
    """Keeps an exponential moving average of each variable.

    average += (1 - d) (weight - average), where d = min(decay, (1 + step) / (10 + step)).
    """

    def __init__(self, variables: Sequence[tf.Variable], decay: float) -> None:
        self._decay = decay
        self._pairs = [
            (state_variable(AVERAGE + plain_name(weight.name), weight), weight)
            for weight in variables
        ]

    def update(self, step: tf.Tensor) -> tf.Operation:
        step = tf.cast(step, tf.float32)
        rate = 1 - tf.minimum(self._decay, (1 + step) / (10 + step))
        return tf.group(
            [
                mean.assign_add(rate * (weight - mean), read_value=False)
                for mean, weight in self._pairs
            ]
        )


def all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(tensor)) for tensor in tensors])


def only_if(condition: tf.Tensor, update: Callable[[], tf.Operation]) -> tf.Tensor:
    """Run `update` if `condition` holds. Return a tensor that waits for it, and tells if it ran."""

    def update_and_confirm() -> tf.Tensor:
        with tf.control_dependencies([update()]):
            return tf.constant(True)

    return tf.cond(condition, update_and_confirm, lambda: tf.constant(False))


def clipped(gradients: Sequence[tf.Tensor], settings: TrainerSettings) -> Sequence[tf.Tensor]:
    if settings.clip_norm:
        return tf.clip_by_global_norm(gradients, settings.clip_norm)[0]
    if limit := settings.clip_value:
        return [tf.clip_by_value(gradient, -limit, limit) for gradient in gradients]
    return gradients


def _first_match(name: str, by_pattern: dict[str, float], default: float) -> float:
    return next((value for key, value in by_pattern.items() if re.search(key, name)), default)


def _constrained(variable: tf.Variable, update: tf.Operation) -> tf.Operation:
    """Return `update`, followed by the variable's constraint if it has one."""
    if variable.constraint is None:
        return update
    with tf.control_dependencies([update]), tf.device(variable.device):
        return variable.assign(variable.constraint(variable.read_value()), read_value=False)
