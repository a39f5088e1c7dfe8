"""The size, the latency and the score of an export, beside those of the float model."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tabulate import tabulate

from launcher.callbacks.inference_runner import evaluate
from launcher.callbacks.metrics.scalar_stats import exact
from launcher.compat.tensorflow_internals import replace_uses
from launcher.core.arrays import Array, Weights
from launcher.distributed.determinism import needed_ops
from launcher.distributed.hosts import Hosts
from launcher.inference.export.check import seconds_for
from launcher.inference.export.data import ExportData
from launcher.inference.export.served import Network
from launcher.models.base.capabilities import ExportScorer
from launcher.models.base.experiment import Experiment
from launcher.models.base.tower import current_tower

_COMPARED = 16  # examples whose outputs are compared
_TINY = 1e-12


class Candidate(NamedTuple):
    """One form of the model."""

    name: str
    size: int  # in bytes
    network: Network


class Comparison(NamedTuple):
    """A table with a row for each candidate, and how much worse the last is than the first.

    `loss` is a share of the first one's score or, for a model without a score, the output error.
    """

    table: str
    loss: float


def compare(
    model: Experiment, weights: Weights, candidates: Sequence[Candidate], data: ExportData
) -> Comparison:
    """Measure each candidate. The first is the reference."""
    examples = list(map(data.inputs, data.validation.sample(_COMPARED)))
    wanted = [candidates[0].network(*example) for example in examples]
    metric, rows, scores = model.best_metric or "loss", [], []
    for name, size, network in candidates:
        count, score = _score(model, metric, weights, network, data)
        error = _error([network(*example) for example in examples], wanted)
        milliseconds = 1000 * seconds_for(network, examples[0])
        rows.append(
            [name, f"{size / 1e6:.2f}", f"{milliseconds:.2f}", f"{score:.4f}", f"{error:.2%}"]
        )
        scores.append(score)
    titles = ["", "MB", "ms at batch 1", f"{metric} on {count:,}", "output error"]
    if not count:
        for row in (titles, *rows):
            del row[3]
    table = tabulate(
        rows, titles, disable_numparse=True, colalign=["left"] + ["right"] * (len(titles) - 1)
    )
    if not count:
        note = f"There is no score: {metric} needs more than the export's outputs."
        return Comparison(f"{table}\n{note}", error)
    return Comparison(table, _loss(scores[0], scores[-1], model, count))


def _loss(before: float, after: float, model: Experiment, count: int) -> float:
    """Return the share of a score that is lost. An error rate counts as the accuracy."""
    is_error_rate = model.best_metric in model.error_rates
    worse = before - after if model.best_mode == "max" else after - before
    if is_error_rate or model.best_mode == "max":
        worse -= 1 / count  # In a small set, a single near tie is a large share.
    return worse / max(abs(1 - before if is_error_rate else before), _TINY)


def _score(
    model: Experiment, name: str, weights: Weights, network: Network, data: ExportData
) -> tuple[int, float]:
    """Return the number of examples and the metric `name`, or 0 if that has no value."""
    loader = data.validation
    first = loader.sample(1)[0]
    served = network(*data.inputs(first))
    metrics = exact(model.metrics())
    needs = [{name.removesuffix(":0") for name in metric.get_fetches()} for metric in metrics]

    def reported(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        return _reported(
            model, dict(zip(served, tensors)), tensors[len(served) :], set().union(*needs)
        )

    specs = [tf.TensorSpec([None] * array.ndim, array.dtype) for array in served.values()]
    scorer = model.predictor(reported, weights, [*specs, *model.get_input_signature()])
    known = scorer(*served.values(), *first).keys()
    usable = [metric for metric, names in zip(metrics, needs) if names <= known]
    if not usable:
        return 0, math.nan

    def outputs(*_: object) -> Iterator[tuple[Array, dict[str, Array]]]:
        for numbers, batch in loader.once():
            found = network(*data.inputs(batch))
            yield from scorer.map([(numbers, [*(found[name] for name in served), *batch])])

    count, scores = evaluate(outputs, weights, usable, loader.size, Hosts())
    score = scores.get(name, scores.get(f"validation_{name}"))
    return (0, math.nan) if score is None else (count, score)


def _reported(
    model: Experiment, served: dict[str, tf.Tensor], inputs: Sequence[tf.Tensor], wanted: set[str]
) -> dict[str, tf.Tensor]:
    """Build those of the model's outputs that follow from an export's, without any weight."""
    found = {spec.name: tensor for spec, tensor in zip(model.get_input_signature(), inputs)}
    if isinstance(model, ExportScorer):
        model.report_served(served, *inputs)
        return found | current_tower().outputs
    if type(model).serve is not Experiment.serve:  # Its names may mean something else there.
        return found
    outputs = model.outputs(sorted(wanted | served.keys()), *inputs)
    for name, tensor in served.items():
        if outputs[name] not in inputs:
            replace_uses(outputs[name], tensor)
    return found | {
        name: tensor
        for name, tensor in (outputs | served).items()
        if all(op.type != "ReadVariableOp" for op in needed_ops([tensor.op]))
    }


def _error(got: Sequence[dict[str, Array]], wanted: Sequence[dict[str, Array]]) -> float:
    """Return the largest, over the float outputs, of the differences' norm over the values'."""
    errors = [0.0]
    for name in (name for name, array in wanted[0].items() if array.dtype.kind == "f"):
        ours, theirs = (
            np.concatenate([row[name].ravel() for row in rows]) for rows in (got, wanted)
        )
        is_finite = np.isfinite(theirs)
        norm = float(np.linalg.norm(theirs[is_finite]))
        errors.append(float(np.linalg.norm(ours[is_finite] - theirs[is_finite])) / (norm or 1))
    return float(np.max(errors))
