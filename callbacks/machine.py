"""Callbacks that watch the machine: a profiler trace, and GPU utilisation."""

import threading
from collections.abc import Sequence

import tensorflow as tf
from tensorpack import Callback
from tensorpack.utils import logger

from launcher.core.console import log
from launcher.distributed import nvidia

_SAMPLE_SECONDS = 5


class Profiler(Callback):
    """Traces steps `first` to `last`, counted from 1, into the run's plugins/profile/."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self._last, self._tracing = first, last, False

    def _trigger_step(self) -> None:
        wanted = self._first <= self.global_step + 1 <= self._last
        if wanted and not self._tracing:
            tf.profiler.experimental.start(logger.get_logger_dir())
            self._tracing = True
        elif not wanted:
            self._after_train()

    _before_epoch = _trigger_step

    def _after_train(self) -> None:
        if self._tracing:
            self._tracing = False
            tf.profiler.experimental.stop()
            log.info(
                "The trace is in %s. TensorBoard opens it, with the xprof package.",
                logger.get_logger_dir(),
            )


class GPUUse(Callback):
    """Logs each epoch's mean utilisation and peak memory of the GPUs with these UUIDs."""

    def __init__(self, uuids: Sequence[str]) -> None:
        self._uuids = uuids
        self._samples: list[tuple[float, float]] = []
        self._done = threading.Event()

    def _before_train(self) -> None:
        threading.Thread(target=self._watch, name="gpu use", daemon=True).start()

    def _after_train(self) -> None:
        self._done.set()

    def _trigger(self) -> None:
        samples, self._samples = self._samples, []
        if samples:
            percentages, megabytes = zip(*samples)
            self.trainer.monitors.put_scalar(
                "gpu_utilization", sum(percentages) / len(samples) / 100
            )
            self.trainer.monitors.put_scalar("gpu_peak_memory_mb", max(megabytes))

    def sample(self) -> None:
        """Record a reading for each GPU whose driver gives one."""
        self._samples += filter(None, map(nvidia.usage, self._uuids))

    def _watch(self) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            self.sample()
