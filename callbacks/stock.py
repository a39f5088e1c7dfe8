"""Making the stock callbacks that a model brings report exact figures and resume exactly."""

from collections.abc import Sequence

import tensorpack
from tensorpack.callbacks.inference_runner import InferenceRunnerBase

from launcher.callbacks.metrics.scalar_stats import ScalarStatsOfBatches, is_scalar_stats
from launcher.callbacks.state import unwrapped
from launcher.compat import stock_dataflows
from launcher.compat.tensorpack_internals import dataflow_of, skip_before_train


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
        elif has_trained and _changes_a_variable_by_function(callback):
            skip_before_train(callback)  # the saved value has had the function applied already


def _changes_a_variable_by_function(callback: tensorpack.Callback) -> bool:
    is_function = isinstance(callback, tensorpack.HyperParamSetterWithFunc)
    return is_function and isinstance(callback.param, tensorpack.GraphVarParam)
