"""Learning from a frozen teacher (Hinton, Vinyals and Dean, 2015)."""

from collections.abc import Sequence

import tensorflow as tf

from launcher.core.errors import InputError
from launcher.core.graph_keys import MIXED_INPUTS
from launcher.models.base.experiment import TEACHER, TEACHER_KEY, Experiment
from launcher.models.base.objective import Objective
from launcher.models.base.tower import current_tower


def with_teacher_loss(
    model: Experiment, objectives: list[Objective], inputs: Sequence[tf.Tensor]
) -> list[Objective]:
    """Give the current tower's objective, mixed with the teacher's loss if the model has a teacher.

    That is (1 - weight) cost + weight T^2 KL(teacher || student), with the logits divided by T.
    """
    mixed_inputs = tf.compat.v1.get_collection_ref(MIXED_INPUTS)
    seen = mixed_inputs.pop() if mixed_inputs else inputs
    if TEACHER not in model.upstream:
        return objectives
    if objectives[0].name:
        raise InputError(f"{TEACHER_KEY} needs a model with one loss, and not a list of Objective.")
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
    divergence = tf.reduce_mean(tf.reduce_sum(tf.exp(target) * (target - student), axis=-1))
    tower.track(distillation_loss=divergence)
    own_part = (1 - settings.weight) * objectives[0].loss
    return [Objective("", own_part + settings.weight * settings.temperature**2 * divergence)]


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
