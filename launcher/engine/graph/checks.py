"""Checks of a model's graph: variables that towers cannot share, and keys without effect."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.compat.keras_internals import failed_in_a_built_layer, variable_maker
from launcher.compat.tensorflow_internals import free_name
from launcher.config.trainer import Schedule, TrainerSettings
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.variables import BATCH_NORMS
from launcher.engine.plan import ResolvedPhase
from launcher.models.base.experiment import Experiment
from launcher.models.base.tower import Tower
from launcher.models.layers.keras_model import was_inside_a_keras_model
from launcher.models.layers.recompute import RECOMPUTED_COLLECTION

_BARE_LAYER = (
    "{}.build_graph calls a bare Keras layer, whose variables the launcher cannot keep. Wrap the "
    "layers in launcher.KerasModel(build), where build() makes a Keras 3 model (import keras)."
)
_BARE_OPTIMIZER = (
    "{}.build_graph makes a Keras optimiser, and so one for each tower. Give Objective a function "
    "that makes it, such as lambda: keras.optimizers.Adam()."
)
_BARE_RANDOM_OP = (
    "{}.build_graph uses keras.random outside a launcher.KerasModel, where its state is not kept. "
    "Use tf.random or current_tower().noise."
)
_BARE_VARIABLE = (
    "{}.build_graph makes a trainable tf.Variable, which towers cannot share, and eval and export "
    "cannot load. Use tf.compat.v1.get_variable."
)
_NAMESAKE = "{}.build_graph gives both a tensor and a variable the name {}. Rename one of them."

_HOW = 'Give their optimisers self.hyperparameter("learning_rate") as the rate'


@contextlib.contextmanager
def refusing_stray_variables(model_name: str) -> Iterator[None]:
    """Raise `InputError` if the block, a call of `build_graph`, makes or uses such variables."""
    problems: list[str] = []

    def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        maker, problem = variable_maker(), None
        if maker is None and arguments.get("trainable") is not False:
            problem = _BARE_VARIABLE.format(model_name)
        elif maker not in (None, "get_variable"):
            problem = _advice(maker).format(model_name)
        elif arguments.get("trainable") and not free_name(arguments["name"]):
            problem = _NAMESAKE.format(model_name, arguments["name"])
        if problem:
            problems.append(problem)
            raise InputError(problem)
        return next_creator(**arguments)

    try:
        with tf.variable_creator_scope(create):
            yield
    except Exception as error:
        if problems:  # Keras has added its own words to the error
            raise InputError(problems[0]) from error
        if failed_in_a_built_layer(error) and not was_inside_a_keras_model(error):
            raise InputError(_BARE_LAYER.format(model_name)) from error
        raise


def _advice(module: str) -> str:
    if ".optimizers" in module:
        return _BARE_OPTIMIZER
    return _BARE_RANDOM_OP if ".random" in module else _BARE_LAYER


def warn_of_idle_options(settings: TrainerSettings, tower: Tower) -> None:
    """Warn if recompute, sync_batch_norm or precision is set but the model does not use it."""
    if settings.recompute and not tfv1.get_collection(RECOMPUTED_COLLECTION):
        log.warning(
            "trainer.recompute has no effect: this model has no launcher.layers.recomputed."
        )
    if settings.sync_batch_norm and tower.count > 1 and not tfv1.get_collection(BATCH_NORMS):
        log.warning(
            "trainer.sync_batch_norm has no effect: this model has no launcher.layers.batch_norm."
        )
    ops = tfv1.get_default_graph().get_operations()
    dtypes = (tensor.dtype for op in ops for tensor in op.outputs)
    if tower.dtype != tf.float32 and tower.dtype not in dtypes:
        log.warning(
            "trainer.precision has no effect: this model casts nothing to current_tower().dtype."
        )


def drop_idle_rate(model: Experiment, phase: ResolvedPhase) -> None:
    """Keep a learning_rate that no optimiser reads out of checkpoints and of stats.json."""
    rate = phase.hyperparameters["learning_rate"]
    if rate.schedule != Schedule() or rate.base != model.settings.learning_rate:
        raise InputError(
            "trainer.schedule and the rates of trainer.phases do not reach the model's Objectives. "
            f"{_HOW}, or leave those keys out."
        )
    if rate.base != model.Settings.model_fields["learning_rate"].default:
        log.warning("model.learning_rate may not reach the model's Objectives. %s.", _HOW)
    (variable,) = tfv1.global_variables("learning_rate:0")
    saved = tfv1.get_collection_ref(tfv1.GraphKeys.GLOBAL_VARIABLES)
    saved[:] = [other for other in saved if other is not variable]
    tfv1.add_to_collection(tfv1.GraphKeys.LOCAL_VARIABLES, variable)
