"""Importing and setting up TensorFlow and tensorpack, and leaving without their slow shutdown."""

import atexit
import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

from launcher.compat import allocator
from launcher.core import console


def start_tensorflow() -> None:
    """Call this before the first import of a module that needs TensorFlow.

    It puts the calling thread into graph mode.
    """
    _import_tensorflow()
    from launcher.compat.tensorflow_internals import set_eager

    # Not disable_v2_behavior(): it brings back reference variables, whose reads race with updates.
    set_eager(False)


@contextlib.contextmanager
def restoring_eager_mode() -> Iterator[None]:
    """Undo, after the block, the graph mode of `start_tensorflow`. It imports nothing."""
    tf = sys.modules.get("tensorflow")
    was_eager = tf is None or tf.executing_eagerly()
    try:
        yield
    finally:
        if was_eager and "tensorflow" in sys.modules:
            from launcher.compat.tensorflow_internals import set_eager

            set_eager(True)


@functools.cache
def _import_tensorflow() -> None:
    # The import makes millions of objects and no garbage. Collecting costs a fifth of its time.
    gc.disable()
    try:
        from launcher.compat.patches import patch_libraries
    finally:
        gc.freeze()
        gc.enable()
    console.quiet_libraries()
    allocator.keep_freed_memory()
    patch_libraries()


def exit_quickly(status: int) -> NoReturn:
    """Run the exit handlers, flush the output, and end the process with `status`."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
