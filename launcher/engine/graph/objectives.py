"""Each objective's gradients and optimiser, and a teacher's share of the loss."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack.tfutils.tower import get_current_tower_context

from launcher.core.errors import InputError, listing
from launcher.core.variables import MIXED_INPUTS, OPTIMIZER, matches, plain_name
from launcher.engine.graph.custom_optimizer import (
    CustomOptimizer,
    made_by,
    optimizer_of,
    refuse_idle_keys,
)
from launcher.engine.graph.optimizer import Optimizer, only_if
from launcher.models.base.experiment import TEACHER, TEACHER_KEY, Experiment, has_custom_optimizer
from launcher.models.base.tower import Objective, Tower, current_tower


class ObjectiveVariables(NamedTuple):
    """An objective, with those of a tower's variables for which it has a gradient."""

    objective: Objective
    variables: list[tf.Variable]


class Optimizers:
    """The optimisers of a step: one for each objective and each copy of the variables.

    Of a custom optimiser there is only one, for the saved copy.

    Args:
        model: Has the config, and perhaps an `optimizer()`.
        phase: The index of the phase.
        devices: The device of each copy of the variables.
        rate: The scheduled learning rate, unless the model has its own optimiser.
    """

    def __init__(
        self, model: Experiment, phase: int, devices: Sequence[str], rate: tf.Tensor | None
    ) -> None:
        self._model, self._devices, self._rate = model, devices, rate
        self._settings = model.config.trainer.in_phase(phase)
        self._made: dict[tuple[str, int], Optimizer | CustomOptimizer] = {}
        self._models_own = []  # made before the towers, which may read its variables
        if has_custom_optimizer(type(model)):
            with tf.device(devices[0]):
                self._models_own.append(optimizer_of(model))

    def gradients(
        self, objectives: Sequence[Objective], tower: Tower
    ) -> tuple[list[ObjectiveVariables], list[tf.Tensor]]:
        """Return the objectives that have variables to change, and the current tower's gradients.

        Those are dense, and already divided by the number of micro-batches.
        """
        context, key = get_current_tower_context(), tfv1.GraphKeys.TRAINABLE_VARIABLES
        has_own = context.has_own_variables
        trainable = context.get_collection_in_tower(key) if has_own else tfv1.get_collection(key)
        if objectives[0].name and context.index == 0:
            self._check(objectives, [plain_name(variable.name) for variable in trainable], tower)
        copy = context.index if context.index < len(self._devices) else 0
        trained, gradients = [], []
        for objective in objectives:
            own = [v for v in trainable if objective.trains(v.name) and not tower.is_frozen(v)]
            pairs = self._gradients(objective, own, copy, tower.num_microbatches) if own else []
            if pairs := [pair for pair in pairs if pair[0] is not None]:
                trained.append(ObjectiveVariables(objective, [variable for _, variable in pairs]))
                gradients += [_dense(*pair) for pair in pairs]
            elif own and objective.name:
                raise InputError(
                    f"The loss of the Objective {objective.name!r} depends on none of its "
                    f"variables, such as {plain_name(own[0].name)}. Check both."
                )
        if not trained:
            raise InputError(
                "The loss depends on no variable that may change. Check trainer.freeze and "
                "trainer.phases."
            )
        return trained, gradients

    def apply(
        self,
        copy: int,
        trained: Sequence[ObjectiveVariables],
        gradients: Sequence[tf.Tensor],
        step: tf.Tensor,
        afterwards: Callable[[], tf.Operation],
    ) -> tf.Operation:
        """Update one copy of the variables by each objective that is due, then run `afterwards`."""
        done: list[tf.Operation] = []
        remaining = iter(gradients)
        for objective, variables in trained:
            own = [next(remaining) for _ in variables]
            if copy and self.is_custom(objective):
                continue
            update = functools.partial(self._of(objective, copy).apply, own, variables)
            if not objective.name:  # an overflow of float16 must skip `afterwards` too
                return update(afterwards)
            with tf.control_dependencies(done):
                done = [_at_every(objective.every, step, functools.partial(update, tf.no_op))]
        with tf.control_dependencies(done):
            return afterwards()

    def loss_scale(self, objective: Objective, copy: int) -> tf.Variable | float:
        """Return the factor that the gradients of `objective` carry."""
        return self._of(objective, copy).loss_scale

    def is_custom(self, objective: Objective) -> bool:
        """Return whether a user's optimiser, and not the config's, serves `objective`."""
        return objective.optimizer is not None or has_custom_optimizer(type(self._model))

    def _gradients(
        self, objective: Objective, variables: list[tf.Variable], copy: int, parts: int
    ) -> list[tuple[tf.Tensor | None, tf.Variable]]:
        optimizer = self._of(objective, copy)
        if isinstance(optimizer, CustomOptimizer) and optimizer.compute_gradients:
            # As in tensorpack, it sees each tower's own loss, and its results are averaged.
            pairs = optimizer.compute_gradients(objective.loss, var_list=variables)
            return [(tf.convert_to_tensor(g) / parts, v) for g, v in pairs if g is not None]
        scaled = objective.loss * (optimizer.loss_scale / parts)
        return list(zip(tf.gradients(scaled, variables), variables))

    def _of(self, objective: Objective, copy: int) -> Optimizer | CustomOptimizer:
        copy = 0 if self.is_custom(objective) else copy
        if (objective.name, copy) not in self._made:
            with tf.init_scope(), tfv1.name_scope(None), tf.device(self._devices[copy]):
                self._made[objective.name, copy] = self._make(objective, copy)
        return self._made[objective.name, copy]

    def _make(self, objective: Objective, copy: int) -> Optimizer | CustomOptimizer:
        scope = f"{OPTIMIZER}{objective.name}/" if objective.name else OPTIMIZER
        if not self.is_custom(objective):
            replica = f"tower{copy}/" if copy else ""
            factor = self._model.rate_factor
            return Optimizer(self._settings, tf.identity(self._rate), replica, scope, factor)
        if (given := objective.optimizer) is not None:
            made = made_by(given, scope) if callable(given) else given
            return CustomOptimizer(self._settings, made, scope, f"The Objective {objective.name!r}")
        made = self._models_own.pop() if self._models_own else optimizer_of(self._model, scope)
        origin = f"{type(self._model).__name__}.optimizer()"
        return CustomOptimizer(self._settings, made, scope, origin)

    def _check(self, objectives: Sequence[Objective], names: list[str], tower: Tower) -> None:
        model = type(self._model)
        if self._settings.precision == "float16":
            raise InputError(
                "trainer.precision float16 scales one loss, and cannot serve a list of Objective. "
                "Use bfloat16."
            )
        if all(objective.optimizer is not None for objective in objectives):
            if has_custom_optimizer(model):
                raise InputError(
                    f"{model.__name__}.optimizer() would not be used, because each Objective has "
                    "its own. Remove one of them."
                )
            refuse_idle_keys(self._settings, "a model whose every Objective has its own optimizer")
        for objective in objectives:
            for pattern in objective.patterns:
                if not any(matches(name, (pattern,)) for name in names):
                    raise InputError(
                        f"The Objective {objective.name!r}: {pattern} matches no trainable "
                        f"variable. There are:{listing(names, 8)}"
                    )
        idle = [name for name in names if not any(found.trains(name) for found in objectives)]
        if idle := [name for name in idle if not tower.is_frozen(name)]:
            raise InputError(
                "No Objective trains these variables. Add them to one's patterns or, if they are "
                f"to stay as they are, to trainer.freeze:{listing(idle, 8)}"
            )


def _dense(gradient: tf.Tensor | tf.IndexedSlices, variable: tf.Variable) -> tf.Tensor:
    dense = tf.convert_to_tensor(gradient)
    return dense if dense.shape.is_fully_defined() else tf.ensure_shape(dense, variable.shape)


def _at_every(every: int, step: tf.Tensor, update: Callable[[], tf.Operation]) -> tf.Operation:
    if every == 1:
        return update()
    return only_if(tf.equal((step + 1) % every, 0), update).op


def with_teacher_loss(
    model: Experiment, objectives: list[Objective], inputs: Sequence[tf.Tensor]
) -> list[Objective]:
    """Return the current tower's objective, mixed with the teacher's loss if there is one.

    That is (1 - weight) cost + weight T^2 KL(teacher || student), with the logits divided by T. A
    model may report its own `distillation_loss` in the place of T^2 KL.
    """
    mixed_inputs = tf.compat.v1.get_collection_ref(MIXED_INPUTS)
    seen = mixed_inputs.pop() if mixed_inputs else inputs
    if TEACHER not in model.upstream:
        return objectives
    if objectives[0].name:
        raise InputError(f"{TEACHER_KEY} needs a model with one loss, and not a list of Objective.")
    tower, settings = current_tower(), model.config.trainer.distillation
    if (taught := tower.outputs.get("distillation_loss")) is not None:
        factor = settings.weight
    else:
        taught, factor = _divergence(model, seen), settings.weight * settings.temperature**2
    tower.track(distillation_loss=taught)
    return [Objective("", (1 - settings.weight) * objectives[0].loss + factor * taught)]


def _divergence(model: Experiment, seen: Sequence[tf.Tensor]) -> tf.Tensor:
    tower, settings = current_tower(), model.config.trainer.distillation
    if "logits" not in tower.outputs:
        raise InputError(
            f"{TEACHER_KEY} needs a model that gives logits, and {type(model).__name__} with this "
            "config does not."
        )
    _check_teacher_fits(model)
    teacher, own = model.upstream[TEACHER], tower.outputs["logits"]
    taught = teacher.apply(lambda *x: teacher.model.outputs(["logits"], *x), *seen)["logits"]
    if not taught.shape[1:].is_compatible_with(own.shape[1:]):
        raise InputError(
            f"{TEACHER_KEY} gives logits of shape {taught.shape[1:]}; model.num_labels needs "
            f"{own.shape[1:]}."
        )
    target, student = (tf.nn.log_softmax(logits / settings.temperature) for logits in (taught, own))
    return tf.reduce_mean(tf.reduce_sum(tf.exp(target) * (target - student), axis=-1))


def _check_teacher_fits(model: Experiment) -> None:
    teacher = model.upstream[TEACHER].model
    own, other = model.get_input_signature()[0], teacher.get_input_signature()[0]
    if not own.is_compatible_with(other):
        raise InputError(
            f"{TEACHER_KEY} takes inputs of shape {other.shape[1:]}, but model.image_shape gives "
            f"{own.shape[1:]}."
        )
    if (teacher.config.dataset.task or "single-label") != "single-label":
        raise InputError(
            f"{TEACHER_KEY} is a {teacher.config.dataset.task} model. Give a classifier."
        )
    if teacher.class_names and teacher.class_names != model.class_names:
        raise InputError(
            f"{TEACHER_KEY} was trained on other classes than those of dataset.path or "
            "dataset.name."
        )
    for role in set(model.upstream) & set(teacher.upstream) - {TEACHER}:
        ours, theirs = model.upstream[role].pretrained, teacher.upstream[role].pretrained
        if ours.fingerprint() != theirs.fingerprint():
            raise InputError(
                f"{TEACHER_KEY} builds on another {role} than {model.dependencies()[role].key}."
            )
