"""What the launcher needs from tensorpack and that has no public name there."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
import tensorpack
from tensorpack.callbacks.hooks import CallbackToHook
from tensorpack.callbacks.steps import MaintainStepCounter
from tensorpack.tfutils.optimizer import ProxyOptimizer
from tensorpack.tfutils.tower import get_current_tower_context
from tensorpack.utils import logger

from launcher.compat.tensorflow_internals import hooked_session
from launcher.core.console import log


class SeekableTrainer(tensorpack.SingleCostTrainer):
    """Tensorpack's trainer, opened up for a main loop that starts at any step."""

    def __init__(self) -> None:
        # The multi-GPU classes' constructors are skipped, because their builders know only /gpu:N.
        tensorpack.SingleCostTrainer.__init__(self)
        self._predictors: list[Any] = []  # the stock list is shared by all trainers

    @property
    def callbacks(self) -> list[tensorpack.Callback]:
        """The registered callbacks, in order, and then the monitors as one more."""
        return self._callbacks.cbs

    def register_callback(self, callback: Any) -> Any:
        """Register all but the stock step counter, since the training op counts its own steps."""
        return isinstance(callback, MaintainStepCounter) or self._register_callback(callback)

    def seek(self, global_step: int, epoch_num: int, local_step: int) -> None:
        """Set the counters that callbacks read under the same names."""
        loop = self.loop
        loop._global_step, loop._epoch_num, loop._local_step = global_step, epoch_num, local_step

    def use_session(self, session: tfv1.Session) -> None:
        """Run steps, the callbacks' hooks and their predictors in `session`."""
        self.sess = session
        for predictor in self._predictors:
            predictor.sess = session
        hooks = [CallbackToHook(callback) for callback in self.callbacks if _has_hook(callback)]
        self.hooked_sess = hooked_session(session, hooks) if hooks else session


@contextlib.contextmanager
def logger_dir(folder: str) -> Iterator[None]:
    """Make stock callbacks write into `folder`. `set_logger_dir` would ask what to do with it."""
    before, logger.LOG_DIR = logger.LOG_DIR, folder
    try:
        yield
    finally:
        logger.LOG_DIR = before


def inferencer_scores(inferencer: tensorpack.Inferencer) -> Mapping[str, float]:
    """Return an inferencer's scores. Its public `trigger_epoch` only sends them to a trainer."""
    return inferencer._after_inference() or {}


def dataflow_of(runner: tensorpack.InferenceRunner) -> tensorpack.DataFlow | None:
    """Return the DataFlow that a stock InferenceRunner reads, if its input is one."""
    return getattr(getattr(runner, "_input_source", None), "ds", None)


def has_own_tower(runner: tensorpack.InferenceRunner) -> bool:
    """Return whether a stock InferenceRunner was given a function to run in place of the model."""
    return runner._tower_func is not None


def skip_before_train(setter: tensorpack.HyperParamSetter) -> None:
    """Make a setter act only when it is triggered, and not as training starts."""
    setter._enable_before_train = False


def forget_optimizer(model: tensorpack.ModelDesc) -> None:
    """Make `get_optimizer` make a new one. It would give that of an earlier graph."""
    memos = vars(model).get("_MEMOIZED_CACHE", {})
    for key in [key for key in memos if "optimizer" in key[0].__name__]:
        del memos[key]


def computes_own_gradients(optimizer: tfv1.train.Optimizer) -> bool:
    """Return whether `compute_gradients`, behind tensorpack's proxies, is overridden."""

    def method(of: Any) -> Any:
        return getattr(of.compute_gradients, "__func__", None)

    while method(optimizer) is ProxyOptimizer.compute_gradients:
        optimizer = optimizer._opt
    return method(optimizer) is not tfv1.train.Optimizer.compute_gradients


def _has_hook(callback: tensorpack.Callback) -> bool:
    """Return whether a callback takes part in `session.run`. The others cost nothing there."""
    names = ("before_run", "after_run", "_before_run", "_after_run")
    kind = type(callback)
    return any(getattr(kind, name) is not getattr(tensorpack.Callback, name) for name in names)


@contextlib.contextmanager
def collected_summaries() -> Iterator[None]:
    """Send the block's `tf.summary.scalar`, `image`, `histogram` and `text` to the monitors.

    They would write only to a default writer, which a graph does not have.
    """
    modules = {tf.summary, tf.compat.v2.summary}
    before = {module: module.write for module in modules}
    for module in modules:
        module.write = _write
    try:
        yield
    finally:
        for module, write in before.items():
            module.write = write


def _write(
    tag: str, tensor: Any, step: Any = None, metadata: Any = None, name: Any = None
) -> tf.Tensor:
    if not get_current_tower_context().is_main_training_tower:
        return tf.constant(False)
    tag = re.sub("^tower0/", "", tag)
    if tfv1.get_default_graph().building_function:
        log.warning("The summary %s is inside a cond, a loop or a tf.function, and is lost.", tag)
        return tf.constant(False)
    if isinstance(metadata, bytes | None):
        metadata = tfv1.SummaryMetadata.FromString(metadata or b"")
    with tf.device("/device:CPU:0"):
        value = tensor() if callable(tensor) else tensor
        if metadata.plugin_data.plugin_name == "scalars":
            summary = tf.raw_ops.ScalarSummary(tags=tag, values=value)
        else:
            summary = tf.raw_ops.TensorSummaryV2(
                tag=tag, tensor=value, serialized_summary_metadata=metadata.SerializeToString()
            )
    tfv1.add_to_collection(tfv1.GraphKeys.SUMMARIES, summary)
    return tf.constant(True)
