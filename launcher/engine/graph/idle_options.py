"""Naming the keys of the config that the step in the default graph makes no use of."""

import tensorflow.compat.v1 as tfv1

from launcher.config.recipes import Schedule
from launcher.config.trainer import TrainerSettings
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.graph_keys import BATCH_NORMS
from launcher.engine.plan import ResolvedPhase
from launcher.models.base.experiment import Experiment
from launcher.models.layers.recompute import RECOMPUTED_COLLECTION

_HOW = 'Give their optimisers self.hyperparameter("learning_rate") as the rate'


def warn_of_idle_options(settings: TrainerSettings, towers: int) -> None:
    """Warn if recompute, sync_batch_norm or precision is set but the model does not use it."""
    if settings.recompute and not tfv1.get_collection(RECOMPUTED_COLLECTION):
        log.warning(
            "trainer.recompute has no effect: this model has no launcher.layers.recomputed."
        )
    if settings.sync_batch_norm and towers > 1 and not tfv1.get_collection(BATCH_NORMS):
        log.warning(
            "trainer.sync_batch_norm has no effect: this model has no launcher.layers.batch_norm."
        )
    ops = tfv1.get_default_graph().get_operations()
    dtypes = (tensor.dtype for op in ops for tensor in op.outputs)
    if settings.precision != "float32" and all(dtype != settings.precision for dtype in dtypes):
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
