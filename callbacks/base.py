"""What callbacks see of the trainer, and how their state is committed with the weights."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import tensorpack
from tensorpack.callbacks.group import Callbacks

from launcher.checkpoint.records import (
    DECISIONS,
    TUNED,
    CheckpointState,
    Decisions,
    Provenance,
    Snapshot,
    TrainState,
)
from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError
from launcher.core.variables import OPTIMIZER_STATE
from launcher.distributed.hosts import Hosts


class TrainerContext(Protocol):
    """A trainer, as `self.trainer` of a callback.

    The hooks run in this order:

        before_train
        for each epoch:
            before_epoch
            trigger_step, after each step
            after_epoch
            trigger_epoch, which by default calls trigger
        after_train

    A resumed run enters its first epoch at the step where it stopped.
    """

    # As in tensorpack
    global_step: int
    epoch_num: int
    max_epoch: int
    steps_per_epoch: int
    monitors: tensorpack.Monitors

    hosts: Hosts
    train_state: TrainState
    callbacks: Sequence[tensorpack.Callback]
    selects_best: bool  # false if no metric sees what the model is trained for
    stopped_between_steps: bool  # true in after_train if the run was interrupted, and can be saved

    # About the last step
    step_metrics: dict[str, float]  # the loss, and what the model tracks
    gradient_norm: float  # over all trained variables, before clipping
    was_skipped: bool  # whether it changed nothing, because it was not finite
    replaced_examples: int  # that stood in for unreadable ones
    input_wait_seconds: float

    def evaluation_is_due(self) -> bool:
        """Return whether the current epoch ends with an evaluation."""

    def variables(self, names: Iterable[str] | None = None) -> dict[str, Array]:
        """Copy the saved variables that have these names, or all of them."""

    def assign(self, values: Weights) -> None:
        """Give variables new values, by name, on every tower."""

    def evaluation_weights(self, from_chief: bool = False) -> Weights:
        """Return the weights that `eval` would load. With `from_chief`, all hosts must call it."""


class Callback(tensorpack.Callback):
    """A tensorpack callback whose `trainer` is typed."""

    trainer: TrainerContext


class Monitor(tensorpack.MonitorBase):
    """A tensorpack monitor whose `trainer` is typed. It runs on the chief, after all callbacks."""

    _chief_only = True
    trainer: TrainerContext


@runtime_checkable
class Stateful(Protocol):
    """A callback that gets its state back when the run resumes, before `before_train`."""

    state_name: str

    def get_state(self) -> Any:
        """Return the state as plain JSON values."""

    def set_state(self, state: Any) -> None: ...


def unwrapped(callbacks: Iterable[Any]) -> Iterator[tensorpack.Callback]:
    """Yield the callbacks, with those inside a wrapper like `PeriodicTrigger` in its place."""
    for callback in callbacks:
        if isinstance(callback, Stateful):
            yield callback
        elif isinstance(callback, tensorpack.ProxyCallback):
            yield from unwrapped([callback.cb])
        elif isinstance(callback, Callbacks):
            yield from unwrapped(callback.cbs)
        else:
            yield callback


def stateful(callbacks: Iterable[Any]) -> Iterator[Stateful]:
    """Yield the callbacks that keep state, also from inside wrappers."""
    return (callback for callback in unwrapped(callbacks) if isinstance(callback, Stateful))


def check_state_names(callbacks: Iterable[Any]) -> None:
    """Refuse two callbacks whose states would be saved under one name."""
    owners: dict[str, Stateful | None] = {"cursor": None}
    for callback in stateful(callbacks):
        name, kind = callback.state_name, type(callback).__name__
        if not isinstance(name, str):
            raise InputError(
                f"The state_name of the callback {kind} is {name!r}. Make it a string."
            )
        if (other := owners.setdefault(name, callback)) is not callback:
            is_ours = other is None or type(other).__module__.startswith("launcher.")
            owner = (
                "the launcher's own"
                if is_ours
                else f"that of the callback {type(other).__name__} too"
            )
            raise InputError(
                f"The state_name {name!r} of the callback {kind} is {owner}. Choose another."
            )


@runtime_checkable
class WritesFiles(Protocol):
    """A callback whose files appear in the run folder with the next checkpoint, or not at all."""

    def take_files(self) -> dict[str, bytes]:
        """Return the contents, by relative path, of the files that changed since the last call."""


class ProvenanceRecord(tensorpack.Callback):
    """Puts into every checkpoint what it was trained under."""

    state_name = "made_under"

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance

    def _setup_graph(self) -> None:
        if names := self.graph.get_collection(OPTIMIZER_STATE):
            self._provenance = self._provenance.replace(optimizer_state=names)

    def get_state(self) -> Any:
        return self._provenance.stored()

    def set_state(self, state: Any) -> None:
        pass


class TunedSettings(Callback):
    """Puts into every checkpoint the keys that its latest evaluation has chosen."""

    state_name = TUNED

    def __init__(self, chosen: Callable[[], dict[str, Any]]) -> None:
        self._chosen = chosen
        self._settings: dict[str, Any] = {}

    def _trigger(self) -> None:
        if self.trainer.evaluation_is_due():
            self._settings = self._chosen()

    def get_state(self) -> Any:
        return self._settings

    def set_state(self, state: Any) -> None:
        self._settings = state


class DataFlowPosition(Callback):
    """Saves the run's place in a plain DataFlow, which has its `marks` by position."""

    _chief_only = False
    state_name = "launcher.dataflow"

    def __init__(self, marks: dict[int, Any]) -> None:
        self._marks = marks

    def get_state(self) -> Any:
        return self._marks.get(self.trainer.train_state.examples)

    def set_state(self, state: Any) -> None:
        if state:
            self._marks[state["position"]] = state


def take_snapshot(trainer: TrainerContext) -> Snapshot:
    """Copy a trainer's variables, and gather its position and the state of its callbacks."""
    state = {callback.state_name: callback.get_state() for callback in stateful(trainer.callbacks)}
    state["cursor"] = dataclasses.asdict(trainer.train_state)
    copied = json.loads(json.dumps(state))  # so that training cannot change it
    return Snapshot(trainer.variables(), CheckpointState.model_validate(copied))


class RecoveryRecord(Callback):
    """Puts `decisions` into each checkpoint, and logs what the epoch needed.

    Args:
        decisions: The run's, which it has already restored.
        policy: The value of trainer.on_non_finite.
        accumulation_steps: The number to log, if the launcher chooses it.
    """

    _chief_only = False
    state_name = DECISIONS

    def __init__(self, decisions: Decisions, policy: str, accumulation_steps: int | None) -> None:
        self._decisions, self._policy = decisions, policy
        self._accumulation_steps = accumulation_steps

    def get_state(self) -> Any:
        state = self.trainer.train_state
        start = None
        if self._policy == "rollback":
            start = max(state.global_step - state.step_in_epoch, self._decisions.epoch_start or 0)
        return dataclasses.asdict(self._decisions) | {"epoch_start": start}

    def set_state(self, state: Any) -> None:
        pass

    def _before_train(self) -> None:
        # Under another policy, which checkpoints of the epoch are left depends on their cadence.
        if self._policy == "rollback" and self._decisions.epoch_start is None:
            self._decisions.epoch_start = self.trainer.train_state.global_step

    def _trigger_epoch(self) -> None:
        decisions, put = self._decisions, self.trainer.monitors.put_scalar
        if self._policy != "fail" or decisions.skipped_in_epoch or decisions.rolled_back_from:
            put("skipped_steps", decisions.skipped_in_epoch)
            put("rollbacks", len(decisions.rolled_back_from))
        if self._accumulation_steps:
            put("accumulation_steps", self._accumulation_steps)
        decisions.skipped_in_epoch, decisions.rolled_back_from, decisions.bad_batches = 0, [], []
