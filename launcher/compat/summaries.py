"""Turning TensorFlow 2's `tf.summary` calls into the summary ops that tensorpack collects."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack.tfutils.tower import get_current_tower_context

from launcher.core.console import log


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
