"""TensorFloat-32, which training may use on a GPU and evaluation never does.

It is one switch for the whole process. TensorFlow also remembers the cuDNN kernel that it chose
for each shape, and not how the switch stood. So evaluation must never meet a shape of training:
whichever came first would choose the kernel for both, and after a resume that can be either.
"""

import contextlib
from collections.abc import Container, Iterable, Iterator

import tensorflow as tf

from launcher.core.arrays import Numbered


def tf32_for_training(
    microbatch_size: int, wanted: bool
) -> contextlib.AbstractContextManager[None]:
    """Use TF32 inside the block if it is `wanted`, except at a size that evaluation needs too."""
    return tf32_switched(wanted and microbatch_size > 1)


@contextlib.contextmanager
def tf32_switched(on: bool) -> Iterator[None]:
    """Set the switch inside the block."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(on)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def unlike_training(batches: Iterable[Numbered], sizes: Container[int]) -> Iterator[Numbered]:
    """Yield `batches`, with each that has one of training's `sizes` cut in halves."""
    for numbers, arrays in batches:
        if len(numbers) == 1 or len(numbers) not in sizes:
            yield numbers, arrays
            continue
        halves = slice(len(numbers) // 2), slice(len(numbers) // 2, None)
        parts = ((numbers[half], [array[half] for array in arrays]) for half in halves)
        yield from unlike_training(parts, sizes)
