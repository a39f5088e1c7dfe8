"""Making the stock callbacks that a model brings report exact figures and resume exactly."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tfv1
import tensorpack
from tensorpack.callbacks.group import Callbacks
from tensorpack.callbacks.inference_runner import InferenceRunnerBase

from launcher.callbacks.base import unwrapped
from launcher.callbacks.metrics.base import ScalarStatsOfBatches, is_scalar_stats
from launcher.compat import stock_dataflows
from launcher.compat.tensorpack_internals import dataflow_of, has_own_tower, skip_before_train
from launcher.core.variables import AVERAGE, plain_name


def is_replaceable(callback: tensorpack.Callback) -> bool:
    """Tell a stock InferenceRunner that runs the model itself on a DataFlow, as `eval` can."""
    kinds = (tensorpack.InferenceRunner, tensorpack.DataParallelInferenceRunner)
    return (
        type(callback) in kinds
        and dataflow_of(callback) is not None
        and not has_own_tower(callback)
    )


def with_runners_replaced(
    callbacks: Sequence[tensorpack.Callback], replace: Callable[[Any], tensorpack.Callback]
) -> list[tensorpack.Callback]:
    """Return `callbacks` with `replace(runner)` for each replaceable runner, in wrappers too."""
    for callback in callbacks:
        if isinstance(callback, tensorpack.ProxyCallback):
            (callback.cb,) = with_runners_replaced([callback.cb], replace)
        elif isinstance(callback, Callbacks):
            callback.cbs = with_runners_replaced(callback.cbs, replace)
    return [replace(found) if is_replaceable(found) else found for found in callbacks]


def adapt(callbacks: Sequence[tensorpack.Callback], first_input: str, has_trained: bool) -> None:
    """Change `callbacks` in place, before they are set up.

    Args:
        callbacks: A model's own.
        first_input: The name of its first input.
        has_trained: Whether the run has taken a step, before a restart or in an earlier phase.
    """
    for callback in unwrapped(callbacks):
        if isinstance(callback, InferenceRunnerBase):
            callback.infs = [
                ScalarStatsOfBatches(metric, first_input) if is_scalar_stats(metric) else metric
                for metric in callback.infs
            ]
            if (flow := dataflow_of(callback)) is not None:
                stock_dataflows.make_passes_exact(flow)
        elif isinstance(callback, tensorpack.HyperParamSetter):
            _adapt_setter(callback, has_trained)


class _EveryCopy(tensorpack.GraphVarParam):
    """A variable that is set on every tower, and in its moving average too."""

    def setup_graph(self) -> None:
        super().setup_graph()
        variables = tfv1.global_variables() + tfv1.local_variables()
        names = (plain_name(found.name).removeprefix(AVERAGE) for found in variables)
        self._copies = [v for v, name in zip(variables, names) if name == self.readable_name]

    def set_value(self, value: float) -> None:
        super().set_value(value)
        for copy in self._copies:
            if copy is not self.var:
                copy.load(value)


def _adapt_setter(setter: tensorpack.HyperParamSetter, has_trained: bool) -> None:
    if not isinstance(setter.param, tensorpack.GraphVarParam):
        return
    if type(setter.param) is tensorpack.GraphVarParam:  # a subclass keeps its own methods
        setter.param = _EveryCopy(setter.param.name, setter.param.shape)
    if has_trained and isinstance(setter, tensorpack.HyperParamSetterWithFunc):
        skip_before_train(setter)  # the saved value has had the function applied already
