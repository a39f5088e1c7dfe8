"""Naming the work that ran out of memory, and the key that makes it smaller."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from launcher.core.console import log
from launcher.core.errors import Failure

OUT_OF_MEMORY = (tf.errors.ResourceExhaustedError, MemoryError)


@contextlib.contextmanager
def out_of_memory(when: str, cure: str) -> Iterator[None]:
    """Turn TensorFlow's or NumPy's error into a `Failure` that gives `when` and `cure`."""
    try:
        yield
    except OUT_OF_MEMORY as error:
        log.debug("%s", error)
        raise Failure(f"Out of memory {when}. {cure}") from error


def out_of_memory_in_evaluation() -> contextlib.AbstractContextManager[None]:
    """Do as `out_of_memory` does, with evaluation's keys as the cure."""
    return out_of_memory(
        "in evaluation", "Lower trainer.eval_batch_size or, for a model of masks, model.tile_size."
    )
