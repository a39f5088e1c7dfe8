"""Telling the terminal, the store, the trackers and the webhook how a run begins and ends."""

import contextlib
from types import TracebackType
from typing import Self

import tensorflow as tf

from launcher.assembly.request import Request
from launcher.callbacks.notifications import Webhook, summary
from launcher.checkpoint.store import RunStore
from launcher.core import signals
from launcher.core.console import log
from launcher.core.errors import Failure, Stopped
from launcher.distributed.membership import membership
from launcher.engine.description import header
from launcher.engine.run import Run
from launcher.engine.tracking import Tracking
from launcher.models import registry

_WEBHOOK_SECONDS = 2  # that the last message may delay the exit


class Outcome:
    """A context manager around a start, which records and announces the error that ends it."""

    def __init__(self, name: str, request: Request, store: RunStore) -> None:
        title = f"{registry.short_name(name)} in {store.location}"
        self.webhook = Webhook(title, membership().rank == 0 and not request.dry_run)
        self._phase: int | None = None  # the last one that was announced
        self._store = store
        self._run: Run | None = None
        self._deferring = contextlib.ExitStack()
        self._tracking: Tracking | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        failure = self._out_of_memory(error)
        try:
            with self._deferring:
                if error:
                    self._record(failure or error)
        finally:
            if self._tracking:
                state = "stopped" if isinstance(error, Stopped) else "failed"
                self._tracking.end(state if error else "finished", self._store.best())
            self.webhook.close(_WEBHOOK_SECONDS)
        if failure:
            raise failure from error

    def watch(self, run: Run) -> None:
        """Name `run`'s step in every later message, and say so if it has nothing left to do."""
        self._run, state = run, run.train_state
        if not run.next_phase():
            why = "raise trainer.max_epochs to extend it"
            if state.stopped_early:
                why = "it stopped early"
            log.info("%s is finished after %d epochs; %s.", run.store.location, state.epochs, why)

    def begin_phase(self, run: Run) -> None:
        """Announce the phase. Before the first, make this start's first write to the store."""
        phase = run.train_state.phase
        if self._phase is None:
            # From here on there is progress to save, so a signal waits for the end of the step.
            self._deferring.enter_context(signals.deferred())
            with run.hosts.propagate_errors():
                self._store.begin(run.launch)
            for line in header(run) if run.hosts.is_chief else ():
                log.info("%s", line)
            self._tracking = Tracking(run)
        elif phase != self._phase:  # After a recovery, the same phase is built again.
            log.info("Phase %d of %d", phase + 1, len(run.plan.phases))
        self._phase = phase

    def finish(self, run: Run) -> None:
        """Mark the run as finished, and announce its best score."""
        was_unfinished = self._store.finish(run.launch)
        self._tracking = self._tracking or Tracking(run)  # also if it was finished already
        if not was_unfinished:
            return
        result = ""
        if best := self._store.best():
            result = f" The best {best.stat} is {best.value:.5g}, from epoch {best.epoch_num}."
        log.info("Finished.%s", result)
        figures = summary(run.rows[-1])
        self.webhook.send(f"finished after {run.train_state.epochs} epochs: {figures}.{result}")

    def _out_of_memory(self, error: BaseException | None) -> Failure | None:
        if not (self._run and isinstance(error, tf.errors.ResourceExhaustedError)):
            return None
        log.debug("%s", error)
        return Failure(
            f"Out of memory at step {self._run.train_state.global_step + 1}. Lower "
            "trainer.batch_size, or use trainer.accumulation_steps (a number, or auto) or "
            "trainer.recompute."
        )

    def _record(self, error: BaseException) -> None:
        is_stop = isinstance(error, Stopped)
        reason = str(error)
        if not isinstance(error, Stopped | Failure):
            reason = f"{type(error).__name__}: {error}"
        step = self._run.train_state.global_step if self._run else None
        log.debug("The run ends", exc_info=error)
        if self._store.abort("stopped" if is_stop else "failed", reason) and is_stop:
            log.info("Saved step %d. The same command resumes from there.", step)
        # A restart that cannot begin is news too; a typing mistake in a new run is not.
        if self._store.holds_a_run():
            when = "" if step is None else f" at step {step}"
            self.webhook.send(f"{'preempted' if is_stop else 'failed'}{when}: {reason}")
