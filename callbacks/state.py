"""What a callback can have committed together with the weights."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import tensorpack
from tensorpack.callbacks.group import Callbacks

from launcher.callbacks.context import Callback, TrainerContext
from launcher.checkpoint.records import CheckpointState, Provenance, Snapshot
from launcher.core.errors import InputError
from launcher.core.variables import OPTIMIZER_STATE


@runtime_checkable
class Stateful(Protocol):
    """A callback that gets its state back when the run resumes, before `before_train`."""

    state_name: str

    def get_state(self) -> Any:
        """Give the state as plain JSON values."""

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
        """Give the contents, by relative path, of the files that changed since the last call."""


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
