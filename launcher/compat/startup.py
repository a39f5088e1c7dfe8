"""Importing and setting up TensorFlow and tensorpack, and leaving without their slow shutdown.

The tuning of memory allocation changes no result, and does nothing outside Linux.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from launcher.core import console

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_KEPT_BYTES, _LARGEST_KEPT_BLOCK = 1 << 30, 32 << 20
_LARGER_THAN_A_STACK = 12 << 20


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that a batch or a snapshot reuses the last one's pages.

    Faulting in new pages costs more than filling them.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def use_huge_pages() -> None:
    """Ask for 2 MB pages under the large blocks that are in use.

    Call it once TensorFlow's pools have their size.

    Kernels from 6.1 do it at once, and older ones over the next minutes.
    """
    if sys.platform != "linux" or not (maps := Path("/proc/self/maps")).exists():
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for addresses in re.findall(rb"(?m)^(\w+)-(\w+) rw-p 0+ 00:00 0 *$", maps.read_bytes()):
        start, end = (int(address, 16) for address in addresses)
        if end - start >= _LARGER_THAN_A_STACK:
            for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
                madvise(start, end - start, advice)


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
    keep_freed_memory()
    patch_libraries()


def exit_quickly(status: int) -> NoReturn:
    """Run the exit handlers, flush the output, and end the process with `status`."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
