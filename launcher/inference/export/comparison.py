"""Comparing an export with its checkpoint: its outputs, its size, its latency and its score."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tabulate import tabulate

from launcher.assembly.data_loader import DataLoader
from launcher.assembly.request import Request
from launcher.callbacks.inference_runner import evaluate
from launcher.callbacks.metrics.base import exact
from launcher.compat import onednn
from launcher.compat.tensorflow_internals import replace_uses
from launcher.core.arrays import Array, Weights, generator
from launcher.core.errors import Failure, InputError
from launcher.distributed.determinism import needed_ops
from launcher.distributed.hosts import Hosts
from launcher.inference.evaluator import Evaluator
from launcher.inference.export.graph import Network
from launcher.inference.serving import serving
from launcher.inference.trained import Trained, open_with_splits
from launcher.models.base.capabilities import ExportScorer
from launcher.models.base.experiment import Experiment
from launcher.models.base.tower import current_tower

_CALIBRATED = 200  # examples

TOLERANCE = 1e-4  # times an output's largest value, if that is above 1

_TRIES = 3
_ANY_SIZE = 71  # This is used where the model takes any size. No stride divides it.
_BENCHMARK_SECONDS = 2

_COMPARED = 16  # examples whose outputs are compared
_TINY = 1e-12


class ExportData(NamedTuple):
    """A model's data, for its export.

    Attributes:
        validation: What `eval` would take.
        training: The training split, if there is one.
        dtypes: The export's inputs, by their places among those that the data gives.
    """

    validation: Evaluator
    training: DataLoader | None
    dtypes: dict[int, type]

    def inputs(self, batch: Sequence[Array]) -> list[Array]:
        """Return what the export takes of a batch. Only TensorFlow would cast it by itself."""
        return [np.asarray(batch[place], dtype) for place, dtype in self.dtypes.items()]

    def calibration(self) -> tuple[list[list[Array]], str]:
        """Return the export's inputs for single examples, and words for where they are from."""
        batches = (self.training or self.validation).sample(_CALIBRATED)
        source = "training examples" if self.training else "of the examples that it is evaluated on"
        return list(map(self.inputs, batches)), f"{len(batches)} {source}"


def open_with_data(target: str, request: Request) -> tuple[Trained, ExportData]:
    """Open a trained model, and its own data or the request's."""
    trained, validation, training = open_with_splits(target, request)
    given = [spec.name for spec in trained.model.get_input_signature()]
    taken = serving(trained.model, trained.pretrained.values).inputs
    if unknown := [spec.name for spec in taken if spec.name not in given]:
        raise InputError(
            f"The export takes {unknown[0]}, but the model's data gives {', '.join(given)}. So it "
            "can be exported only without --int8 and --data."
        )
    dtypes = {given.index(spec.name): spec.dtype.as_numpy_dtype for spec in taken}
    return trained, ExportData(validation, training, dtypes)


def verify(
    network: Network, names: list[str], reference: Network, specs: Sequence[tf.TensorSpec]
) -> float:
    """Return the largest difference from `reference` at two batch sizes, or raise Failure.

    An argmax may flip on a near tie, so a mismatch is retried with other inputs.
    """
    for seed in range(_TRIES):
        differences: list[float] = []
        for count in (2 if onednn.single_images_are_slow() else 1, 3):
            arrays = [_test_input(spec, count, seed) for spec in specs]
            wanted, exported = reference(*arrays).values(), network(*arrays)
            differences += map(_difference, (exported[name] for name in names), wanted)
        if (worst := float(np.max(differences))) <= TOLERANCE:
            return worst
    raise Failure(
        f"The export differs from the checkpoint by {worst:.1e}, more than {TOLERANCE}, and was "
        "not written."
    )


def median_seconds(network: Network, specs: Sequence[tf.TensorSpec], count: int) -> float:
    """Time `network` on a batch of `count` examples."""
    return seconds_for(network, [_test_input(spec, count, 0) for spec in specs])


def seconds_for(network: Network, arrays: Sequence[Array]) -> float:
    """Return the median time of a call with these inputs."""
    network(*arrays)  # The first call warms up.
    times: list[float] = []
    while len(times) < 3 or sum(times) < _BENCHMARK_SECONDS:
        started = time.perf_counter()
        network(*arrays)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _difference(got: Array, wanted: Array) -> float:
    got, wanted = np.asarray(got), np.asarray(wanted)
    if got.shape != wanted.shape:
        return math.inf
    if wanted.dtype.kind in "OSU":
        texts = ([tf.compat.as_bytes(text) for text in array.flat] for array in (got, wanted))
        return 0.0 if next(texts) == next(texts) else math.inf
    differs = got != wanted  # so that a mask's -inf equals itself
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if wanted.dtype.kind == "f" else 1
    return np.abs(got[differs].astype(float) - wanted[differs]).max(initial=0) / scale


def _test_input(spec: tf.TensorSpec, count: int, seed: int) -> Array:
    """Return a batch of noisy waves, which excite a network more like photos than noise does.

    Whole numbers other than pixels are 0 or 1, which any table has. One an example, as a length
    is, is 1.
    """
    rng = generator("export", seed)
    shape = [count, *(side or _ANY_SIZE for side in spec.shape[1:])]
    phase = sum(indices * rng.uniform(0, 0.4) for indices in np.indices(shape, sparse=True))
    values = 0.5 + 0.4 * np.sin(phase) + rng.uniform(-0.1, 0.1, shape)
    if spec.dtype == tf.string:
        return np.where(values > 0.5, "1", "0").astype(object)
    if spec.dtype == tf.uint8:
        values *= 255
    elif not spec.dtype.is_floating:
        values = np.rint(values) if len(shape) > 1 else np.ones(shape)
    return values.astype(spec.dtype.as_numpy_dtype)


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
    verdict: str  # the same in words, which follow the name of the last candidate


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
    elif isinstance(model, ExportScorer) and model.ranks_outputs:
        for row in (titles, *rows):
            del row[4]
    table = tabulate(
        rows, titles, disable_numparse=True, colalign=["left"] + ["right"] * (len(titles) - 1)
    )
    if not count:
        note = f"There is no score: {metric} needs more than the export's outputs."
        return Comparison(f"{table}\n{note}", error, f"has outputs that differ by {error:.2%}.")
    before, after = scores[0], scores[-1]
    change = f"{metric} went from {before:.4f} to {after:.4f} on {count:,} examples."
    verdict = f"scored no worse: {change}"
    if not (after >= before if model.best_mode == "max" else after <= before):
        verdict = f"scored worse: {change}"
        if metric in model.error_rates:
            verdict += f" That is {round((after - before) * count):,} more wrong."
    return Comparison(table, _loss(before, after, model, count), verdict)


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
