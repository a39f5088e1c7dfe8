"""Running a model outside training, with its weights as constants or as refillable slots."""

import contextlib
import contextvars
import dataclasses
import itertools
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack.tfutils.tower import PredictTowerContext

from launcher.compat import onednn
from launcher.core.arrays import Array, Numbered, Weights
from launcher.core.errors import InputError, listing
from launcher.core.variables import GLOBAL_STEP
from launcher.distributed import determinism
from launcher.distributed.devices import Devices
from launcher.models.base.tower import Tower

TowerFunction = Callable[..., Mapping[str, tf.Tensor]]

Recipe = Callable[[Weights], Array]  # makes a slot's value from the weights

_SLOTS = "launcher_weight_slots"  # the graph collection
_ALIGNMENT = 64  # of TensorFlow's buffers, in bytes
_only_device = contextvars.ContextVar[str]("only_device", default="")
_building = threading.RLock()  # tensorpack's tower context is one for all threads


@contextlib.contextmanager
def only_on(device: str) -> Iterator[None]:
    """Give each `Predictor` that this thread makes in the block this one device."""
    token = _only_device.set(device)
    try:
        yield
    finally:
        _only_device.reset(token)


class Predictor:
    """Runs a function of tensors on arrays, with a copy of its graph on each device.

    Args:
        function: Builds named output tensors from input tensors.
        weights: The values of the variables that it uses.
        devices: Where to run it.
        tower: What `current_tower()` gives inside it.
        signature: The specs of its inputs. By default they follow from the first call, which is
            when the graph is built.
    """

    def __init__(
        self,
        function: TowerFunction,
        weights: Weights,
        devices: Devices,
        tower: Tower,
        signature: Sequence[tf.TensorSpec] | None = None,
    ) -> None:
        self._function, self._signature = function, signature
        self._weights, self._tower = weights, tower.blank(fast_cpu_kernels=devices.fast_cpu_kernels)
        self.devices = devices
        self._names = [_only_device.get()] if _only_device.get() else devices.names
        self.used: set[str] = set()  # the names of the weights that the graph reads
        self._graph: tf.Graph | None = None
        self._towers: list[tuple[list[tf.Tensor], Mapping[str, tf.Tensor]]] = []
        self._session: tfv1.Session | None = None
        self._doubles_single_examples = False

    def __call__(self, *arrays: Array) -> dict[str, Array]:
        """Return the outputs for one batch, whose examples are numbered from 0."""
        return next(self.map([(np.arange(len(arrays[0])), arrays)]))[1]

    def map(self, batches: Iterable[Numbered]) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Yield the example numbers and the outputs for each batch, in order.

        Each device takes one batch at a time.
        """
        remaining = iter(batches)
        while group := list(itertools.islice(remaining, len(self._names))):
            session = self._session or self._open([_spec(array) for array in group[0][1]])
            twice = [self._doubles_single_examples and len(numbers) == 1 for numbers, _ in group]
            feeds = {
                placeholder: np.concatenate([value, value]) if is_twice else value
                for (placeholders, _), (numbers, arrays), is_twice in zip(
                    self._towers, group, twice
                )
                for placeholder, value in zip(placeholders, [numbers, *arrays])
            }
            fetches = [outputs for _, outputs in self._towers[: len(group)]]
            for (numbers, _), found, is_twice in zip(group, session.run(fetches, feeds), twice):
                yield numbers, _first_halves(found, fetches[0]) if is_twice else found

    def map_tiles(self, tiles: Iterable[Sequence[Array]]) -> Iterator[dict[str, Array]]:
        """Yield the outputs for each large example, which like its inputs have no batch axis.

        Where a single one would be computed twice, two of one shape share that batch.
        """

        def batches() -> Iterator[Numbered]:
            for _, alike in itertools.groupby(tiles, lambda arrays: arrays[0].shape):
                for first in alike:
                    self.build([_spec(array[None]) for array in first])
                    group = [first, *itertools.islice(alike, int(self._doubles_single_examples))]  # noqa: B031
                    yield np.zeros(len(group), int), list(map(np.stack, zip(*group)))

        for numbers, outputs in self.map(batches()):
            yield from ({k: x[row] for k, x in outputs.items()} for row in range(len(numbers)))

    def build(self, signature: Sequence[tf.TensorSpec] = ()) -> None:
        """Build the graph, unless that is done. The constructor's signature comes first."""
        if self._graph:
            return
        self._towers = []
        with _building, tf.Graph().as_default() as graph:
            tfv1.set_random_seed(self._tower.seed)
            for number, device in enumerate(self._names):
                with tf.device(device), PredictTowerContext(f"predict{number}"):
                    self._towers.append(self._build_tower(self._signature or signature))
            refuse_stray_variables()
            determinism.order_sums(graph)
            if self._tower.fast_cpu_kernels:
                self._speed_up_convolutions(graph)
        determinism.check_graph(tensor.op for tensor in self._towers[0][1].values())
        self._graph = graph

    def load(self, weights: Weights) -> None:
        """Use these weights from now on. They have the names and the shapes of the first."""
        self.close()
        self._weights = weights

    def close(self) -> None:
        """Free the session and the weights, but keep the graph. Call `load` before the next use."""
        if self._session:
            self._session.close()
        self._session, self._weights = None, {}

    def _speed_up_convolutions(self, graph: tf.Graph) -> None:
        onednn.double_single_images(graph)
        is_slow = bool(onednn.slow_convolutions(graph))
        self._doubles_single_examples = is_slow and not self._tower.training
        # It takes another copy of the weights, which several towers would multiply.
        if self.devices.names == ["/device:CPU:0"]:
            keep_precomputed_filters()

    def _open(self, signature: Sequence[tf.TensorSpec]) -> tfv1.Session:
        self.build(signature)
        self._session = tfv1.Session(graph=self._graph, config=self.devices.session_config())
        fill_slots(self._session, self._weights)
        graph, keys = self._session.graph, tfv1.GraphKeys
        local = [variable.initializer for variable in graph.get_collection(keys.LOCAL_VARIABLES)]
        if initializers := local + graph.get_collection(keys.TABLE_INITIALIZERS):
            self._session.run(initializers)
        return self._session

    def _build_tower(
        self, signature: Sequence[tf.TensorSpec]
    ) -> tuple[list[tf.Tensor], Mapping[str, tf.Tensor]]:
        numbers = tfv1.placeholder(tf.int64, [None], "example_ids")
        inputs = [
            tfv1.placeholder(spec.dtype, [None, *spec.shape[1:]], spec.name) for spec in signature
        ]
        tower = self._tower.blank(example_ids=numbers)
        with tower.active(), slot_weights(self._weights) as self.used:
            outputs = self._function(*inputs)
        # An output may be a weight itself, whose slot is filled only if an op reads it.
        return [numbers, *inputs], {name: tf.identity(value) for name, value in outputs.items()}


def refuse_stray_variables() -> None:
    """Raise `InputError` if the default graph, which is for inference, has any variable."""
    if stray := [variable.op.name for variable in tfv1.global_variables()]:
        raise InputError(
            "These variables cannot be given their trained values. Make them with "
            f"tf.compat.v1.get_variable, or in a launcher.KerasModel:{listing(stray)}"
        )


def _first_halves(found: dict[str, Array], tensors: Mapping[str, tf.Tensor]) -> dict[str, Array]:
    """Return the outputs for one example from those for two copies of it."""
    halves = dict(found)
    for name, array in found.items():
        if np.ndim(array) and not tensors[name].shape[:1].is_fully_defined():  # it has their rows
            halves[name] = array[: len(array) // 2]
    return halves


def _spec(array: Array) -> tf.TensorSpec:
    return tf.TensorSpec(array.shape, tf.as_dtype(array.dtype))


@dataclasses.dataclass(frozen=True)
class _Slot:
    """A buffer on one device. It is in no collection of variables."""

    content: Hashable  # equal for the towers' slots that hold the same value
    recipe: Recipe
    value: tf.Tensor
    feed: tf.Tensor
    fill: tf.Operation
    is_precomputed: bool


def constant_weights(weights: Weights) -> contextlib.AbstractContextManager[set[str]]:
    """Make `get_variable` return constants from `weights`, by names relative to this scope.

    Yields:
        The set of names that have been asked for, which grows as the graph is built.

    Raises:
        InputError: At the end, if a variable was missing or had another shape.
    """
    return _given(weights, lambda name: tf.constant(weights[name], name=name))


def slot_weights(weights: Weights) -> contextlib.AbstractContextManager[set[str]]:
    """Do as `constant_weights` does, but keep the values out of the graph. See `fill_slots`."""
    return _given(weights, lambda name: _add_slot(name, operator.itemgetter(name), weights[name]))


def fill_slots(session: tfv1.Session, weights: Weights) -> None:
    """Give the values that follow from `weights` to the slots that the session's graph reads."""
    slots = [slot for slot in session.graph.get_collection(_SLOTS) if slot.value.consumers()]
    recipes = {slot.content: slot.recipe for slot in slots}
    values = {content: _aligned(recipe(weights)) for content, recipe in recipes.items()}
    if slots:
        feeds = {slot.feed: values[slot.content] for slot in slots}
        session.run([slot.fill for slot in slots], feeds)


def _aligned(value: Array) -> Array:
    """Return a copy that TensorFlow takes as it is, so that all slots on a CPU share its memory."""
    value = np.asarray(value)
    if value.dtype.kind not in "biuf":
        return value
    room = np.empty(value.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(value.shape, value.dtype, room, -room.ctypes.data % _ALIGNMENT)
    copy[...] = value
    return copy


def keep_precomputed_filters() -> None:
    """Let oneDNN keep the precomputed filters of the default graph. A session then fills once."""
    for slot in tfv1.get_collection(_SLOTS):
        for op in slot.value.consumers() if slot.is_precomputed else ():
            if op.type == "Conv2D" and op.inputs[1] is slot.value:
                onednn.keep_filter(op)


def is_slot(weight: tf.Tensor | tf.Variable) -> bool:
    """Return whether `slot_weights` gave this weight, or `precomputed` did from such weights."""
    return any(slot.value is weight for slot in tfv1.get_collection(_SLOTS))


def precomputed(
    function: Callable[..., Any], *weights: Any, shape: Sequence[int] | None = None
) -> Any:
    """Return `function(*weights)`, computed once by NumPy where the weights cannot change.

    Args:
        function: Arithmetic that works on arrays and on tensors. Its result has the dtype of its
            first argument. What it closes over must follow from `weights` and `shape`.
        weights: What `get_variable` or this function returned.
        shape: That of the result, if it is not the first argument's.
    """
    if any(isinstance(weight, tf.Variable) for weight in weights):
        return function(*weights)
    slots = {slot.value.ref(): slot for slot in tfv1.get_collection(_SLOTS)}
    if all(weight.ref() in slots for weight in weights):
        parts = [slots[weight.ref()] for weight in weights]
        spec = tf.TensorSpec(shape or weights[0].shape, weights[0].dtype)
        content = getattr(function, "__code__", function), spec, *(part.content for part in parts)
        with tf.init_scope():
            return _add_slot(
                content, lambda found: function(*(x.recipe(found) for x in parts)), spec
            )
    values = [tf.get_static_value(weight) for weight in weights]
    if any(value is None for value in values):
        return function(*weights)
    return tf.constant(function(*values))


def mismatch(name: str, shape: Sequence[int], weights: Weights) -> str:
    """Return a line that says why `weights` cannot give the variable `name` of this shape."""
    found = f"has shape {list(weights[name].shape)}" if name in weights else "is missing"
    return f"{name} {found}; the model needs {list(shape)}"


@contextlib.contextmanager
def _given(weights: Weights, make: Callable[[str], tf.Tensor]) -> Iterator[set[str]]:
    tensors: dict[str, tf.Tensor] = {}
    asked: set[str] = set()
    problems: list[str] = []

    def getter(
        getter: Any, name: str, shape: Any = None, initializer: Any = None, **rest: Any
    ) -> Any:
        if name not in tensors:
            asked.add(name)
            if shape is None and not callable(initializer):
                shape = getattr(initializer, "shape", None)
            wanted = tf.TensorShape(shape)
            with tf.init_scope():
                if name in weights and wanted.is_compatible_with(weights[name].shape):
                    tensors[name] = make(name)
                else:
                    problems.append(mismatch(name, wanted.as_list() if wanted else [], weights))
                    tensors[name] = tf.zeros(wanted.as_list() if wanted else [])
        return tensors[name]

    # All of TensorFlow's and tensorpack's getters of the global step look in this collection.
    if GLOBAL_STEP in weights and not tfv1.get_collection(tfv1.GraphKeys.GLOBAL_STEP):
        tensors[GLOBAL_STEP] = make(GLOBAL_STEP)
        tfv1.add_to_collection(tfv1.GraphKeys.GLOBAL_STEP, tensors[GLOBAL_STEP])
    scope = tfv1.VariableScope(False, custom_getter=getter)
    try:
        with tfv1.variable_scope(scope, auxiliary_name_scope=False):
            yield asked
    except AttributeError as error:
        used = [name for name, tensor in tensors.items() if tensor is error.obj]
        if not used:
            raise
        raise InputError(
            f"Outside training, the variable {used[0]} is a plain tensor. Call its methods, such "
            "as assign, only under `if self.training:`."
        ) from error
    if problems:
        raise InputError(f"The weights do not fit the model. Check its config:{listing(problems)}")


def _add_slot(content: Hashable, recipe: Recipe, like: Array | tf.TensorSpec) -> tf.Tensor:
    name = content if isinstance(content, str) else None  # that of a weight itself
    dtype, shape = tf.as_dtype(like.dtype), like.shape
    shared_name = tfv1.get_default_graph().unique_name("slot")
    handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=shared_name)
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype, name=name)
    feed = tfv1.placeholder(dtype, shape)
    fill = tf.raw_ops.AssignVariableOp(resource=handle, value=feed)
    tfv1.add_to_collection(
        _SLOTS, _Slot(content, recipe, value, feed, fill, is_precomputed=not name)
    )
    return value
