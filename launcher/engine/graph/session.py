"""Creating the training session, and giving its variables their first values."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack.tfutils.sessinit import SessionInit

from launcher.checkpoint.migrations import upgrade_numbered_names
from launcher.compat.tensorflow_internals import initial_value_input
from launcher.core.arrays import Array, Weights
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.core.variables import (
    AVERAGE,
    FIRST_VALUES,
    OPTIMIZER_STATE,
    is_model_variable,
    matches,
)
from launcher.dataflows.datasets.splits import numbered
from launcher.distributed.hosts import Hosts
from launcher.engine.graph.custom_optimizer import model_variables
from launcher.models.base.capabilities import HeadFitter
from launcher.models.base.context import Pretrained
from launcher.models.base.experiment import Experiment
from launcher.models.base.predictor import mismatch
from launcher.models.base.source import is_built_in

Shapes = dict[str, tuple[int, ...]]


class SessionCreator(tfv1.train.SessionCreator):
    """Creates a session on this host's devices, in its cluster if it has one."""

    def __init__(self, model: Experiment, hosts: Hosts) -> None:
        self._devices, self._hosts = model.devices, hosts
        self._is_built_in = is_built_in(type(model))

    def create_session(self) -> tfv1.Session:
        config = self._devices.session_config()
        ops = tfv1.get_default_graph().get_operations()
        if not self._devices.gpus and any("GPU" in op.device for op in ops):
            log.debug("A stock callback has built a tower on /gpu:0. It runs on the CPU.")
            config.allow_soft_placement = True
        is_serial = config.inter_op_parallelism_threads == 1 and self._devices.threads > 1
        # A second op fills the gaps of the first. A user's graph may depend on its ops' order.
        if is_serial and self._devices.fast_cpu_kernels and self._is_built_in:
            config.inter_op_parallelism_threads = 2
        self._hosts.configure(config)
        return tfv1.Session(self._hosts.target, config=config)


class FromScratch(SessionInit):
    """Gives each variable its initialiser's value, unless `first_values` has one for it."""

    def first_values(self) -> Weights:
        """Return values by name. Raises `InputError` if they do not fit the model."""
        return {}

    def _completed(self, values: dict[str, Array]) -> dict[str, Array]:
        """Return `first_values` with those that take too long to compute for a mere check."""
        return values

    def _amend(self, session: tfv1.Session, variables: Mapping[str, tf.Variable]) -> None:
        """Change parts of the variables, once they have their first values."""

    def _run_init(self, session: tfv1.Session) -> None:
        saved = {variable.op.name: variable for variable in tfv1.global_variables()}
        values = self._completed(dict(self.first_values()))
        for variable, first_value in tfv1.get_collection(FIRST_VALUES):
            if variable.op.name not in values:
                values[variable.op.name] = first_value()
        given = [
            variable
            for name, variable in saved.items()
            if name in values and values[name].shape == tuple(variable.shape)
        ]
        start_averages = [
            variable.assign(saved[name.removeprefix(AVERAGE)], read_value=False)
            for name, variable in saved.items()
            if name.startswith(AVERAGE) and name not in values
        ]
        variables = [*saved.values(), *tfv1.local_variables()]
        tables = tfv1.get_collection(tfv1.GraphKeys.TABLE_INITIALIZERS)
        initializers = [variable.initializer for variable in variables]
        session.run(initializers + tables, initializer_feeds(given, values))
        self._amend(session, saved)
        if start_averages:
            session.run(start_averages)


class FromCheckpoint(FromScratch):
    """Restores a checkpoint of the run itself, which must hold all but `optional` variables."""

    def __init__(self, arrays: Weights, optional: tuple[str, ...]) -> None:
        self._arrays, self._optional = arrays, optional

    def first_values(self) -> Weights:
        names = [variable.op.name for variable in tfv1.global_variables()]
        arrays = upgrade_numbered_names(self._arrays, names)
        self._check(arrays)
        return arrays

    def _check(self, arrays: Weights) -> None:
        if problems := _mismatches(arrays, _without(model_shapes(), self._optional)):
            raise InputError(
                "The run's checkpoint does not fit the model. Use another --dir, or "
                f"--force:{listing(problems)}"
            )

    def _run_init(self, session: tfv1.Session) -> None:
        super()._run_init(session)
        self._arrays = {}  # they are as large as the model


class FromParent(FromCheckpoint):
    """Restores the checkpoint that a fork begins with. The model must have just its variables."""

    def __init__(
        self, arrays: Weights, optional: tuple[str, ...], optimizer_state: Sequence[str]
    ) -> None:
        super().__init__(arrays, optional)
        self._optimizer_state = optimizer_state

    def _check(self, arrays: Weights) -> None:
        shapes = model_shapes()
        known = {*shapes, *self._optimizer_state, *tfv1.get_collection(OPTIMIZER_STATE)}
        unknown = [
            name
            for name in _without(arrays, self._optional)
            if is_model_variable(name) and name not in known
        ]
        problems = _mismatches(arrays, _without(shapes, self._optional))
        if problems := problems + [f"{name} is not in the model" for name in unknown]:
            raise InputError(
                "--fork: the parent's weights do not fit the changed model. Undo the change, or "
                f"take what fits with --load and trainer.strict_load=false:{listing(problems)}"
            )


class FromWeights(FromScratch):
    """Loads the weights of --load. Of the head, it keeps the rows of the classes that both have."""

    def __init__(self, pretrained: Pretrained, model: Experiment, hosts: Hosts) -> None:
        self._pretrained, self._model, self._hosts = pretrained, model, hosts
        self._kept: dict[str, tuple[Array, Array]] = {}  # by variable: which rows, and their values

    def first_values(self) -> Weights:
        pretrained, model = self._pretrained, self._model
        extra = tfv1.get_collection(OPTIMIZER_STATE)
        weights = {name: array for name, array in pretrained.weights.items() if name not in extra}
        shapes = _without(model_shapes(), pretrained.uncovered)
        head = {name: shape for name, shape in shapes.items() if matches(name, model.head)}
        weights = _without(weights, model.head) | self._known_head(head)
        shapes = {name: shapes[name] for name in shapes if name in weights or name not in head}
        problems = _mismatches(weights, _without(shapes, model.optional_weights))
        needed = _without(weights, model.optional_weights)
        problems += [f"{name} is not in the model" for name in needed if name not in shapes]
        usable = {name: array for name, array in weights.items() if shapes.get(name) == array.shape}
        if problems and not usable:
            raise InputError(
                f"--load: none of the {len(pretrained.weights)} variables in {pretrained.name} "
                f"matches the model. Check the config's model section:{listing(problems)}"
            )
        if problems and model.config.trainer.strict_load:
            raise InputError(
                f"--load: {pretrained.name} does not fit the model. Change the config, or skip "
                f"these with trainer.strict_load=false:{listing(problems)}"
            )
        if problems:
            log.warning("--load skipped these:%s", listing(problems, len(problems)))
        return usable

    def _known_head(self, head: Shapes) -> dict[str, Array]:
        """Return the head's variables that the weights give whole, and note parts of the others."""
        pretrained, model, axis = self._pretrained, self._model, self._model.class_axis
        whole, new, lines = {}, [], {}
        for name, shape in head.items():
            before = model.row_names(
                name, pretrained.class_names, pretrained.config.get("model", {})
            )
            now = model.row_names(name, model.class_names, model.settings.model_dump())
            given = pretrained.weights.get(name)
            rows = np.array([-1]) if given is None else _rows(given.shape, shape, axis, before, now)
            if given is None or rows.max() < 0:
                new.append(name)
            elif rows.min() >= 0:
                whole[name] = given.take(rows, axis)
            else:
                self._kept[name] = rows >= 0, np.moveaxis(given, axis, 0)[rows[rows >= 0]]
            if name not in new and before and tuple(before) != tuple(now):
                lines[tuple(now)] = [each for each in now if each in before]
        for names, known in lines.items():
            log.info("The head keeps %d of %d by name: %s.", len(known), len(names), _some(known))
        if new:
            log.info("The head is reinitialised: %s.", _some(new))
        return whole

    def _amend(self, session: tfv1.Session, variables: Mapping[str, tf.Variable]) -> None:
        for name, (is_kept, rows) in self._kept.items():
            value = session.run(variable := variables[name]).copy()
            np.moveaxis(value, self._model.class_axis, 0)[is_kept] = rows
            session.run(variable.initializer, initializer_feeds([variable], {name: value}))

    def _completed(self, values: dict[str, Array]) -> dict[str, Array]:
        """Fit the head, if it is all that is missing. All hosts take the chief's."""
        model = self._model
        missing = _without(model_shapes(), model.optional_weights).keys() - values
        if not (
            isinstance(model, HeadFitter)
            and missing
            and all(matches(name, model.head) for name in missing)
        ):
            return values
        head: dict[str, Array] = {}

        def fit(check: Callable[[], None]) -> None:
            head.update(model.fitted_head(values, check) if self._hosts.is_chief else {})

        self._hosts.at_own_pace(fit)
        if model.config.dataset.task in (None, "single-label"):
            # A softmax ignores what all rows share, so the fitted rows can move to the kept ones.
            for name, (is_kept, rows) in self._kept.items() if head else ():
                head[name] += (rows.T - head[name][..., is_kept]).mean(-1, keepdims=True)
        return values | dict(self._hosts.broadcast(head))


def model_shapes() -> Shapes:
    """Return the shape of each of the model's own variables in the default graph."""
    return {variable.op.name: tuple(variable.shape) for variable in model_variables()}


def initializer_feeds(variables: Sequence[tf.Variable], values: Weights) -> dict[tf.Tensor, Array]:
    """Return the feeds with which the initialisers of `variables` assign `values`."""
    return {
        initial_value_input(variable): np.asarray(
            values[variable.op.name], variable.dtype.as_numpy_dtype
        )
        for variable in variables
    }


def _rows(
    old: Sequence[int], new: Sequence[int], axis: int, before: Sequence[str], now: Sequence[str]
) -> Array:
    """Return the row of the old variable that each row of the new one stands for, or -1.

    Along `axis`, a variable has its classes one or more times over, and perhaps some last rows of
    no class. Classes that are only numbered match if there are as many.
    """
    if tuple(old) == tuple(new) and tuple(before) in ((), tuple(now)):
        return np.arange(new[axis])
    are_numbers = all(tuple(names) == numbered(len(names)) for names in (before, now))
    if are_numbers or not set(before) & set(now) or len(old) != len(new):
        return np.array([-1])
    repeats, rest = divmod(new[axis], len(now))
    if len(now) == 1 and old[axis] != repeats * len(before):
        repeats, rest = 1, new[axis] - 1
    expected = list(new)
    expected[axis] = repeats * len(before) + rest
    if expected != list(old):
        return np.array([-1])
    known = {name: place for place, name in enumerate(before)}
    places = np.array([known.get(name, -1) for name in now])
    rows = np.where(places < 0, -1, places + len(before) * np.arange(repeats)[:, None])
    return np.append(rows, repeats * len(before) + np.arange(rest))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + ", ..." * (len(names) > 4)


def _without(by_name: Mapping, patterns: tuple[str, ...]) -> dict:
    return {name: value for name, value in by_name.items() if not matches(name, patterns)}


def _mismatches(weights: Weights, shapes: Shapes) -> list[str]:
    return [
        mismatch(name, shape, weights)
        for name, shape in shapes.items()
        if name not in weights or weights[name].shape != shape
    ]
