"""The command `debug`: one batch through a model, layer by layer, and an attempt to overfit it."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import tensorflow as tf

from launcher.assembly.request import Request
from launcher.checkpoint.records import CheckpointState
from launcher.checkpoint.store import RunStore
from launcher.core import signals
from launcher.core.console import Progress, log
from launcher.core.errors import InputError
from launcher.distributed import determinism
from launcher.engine.graph.inspection import Layer, find_layers, first_fault, statistics_of
from launcher.engine.open_run import open_run
from launcher.engine.outcome import header
from launcher.engine.run import Run
from launcher.engine.train import built_trainer
from launcher.engine.trainers.base import NotFinite, ResumableTrainer
from launcher.models.base.debugging import BREAKPOINTS
from launcher.models.base.source import is_built_in

# These keys would hide the layers' outputs inside other ops, or recover from what is to be seen.
_PLAIN_GRAPH = ("fast_cpu_kernels=false", "recompute=false", "xla=false", "on_non_finite=fail")
_STEPS = 40
_FALL, _LEARNED, _SPIKE = 0.1, 0.9, 10  # changes of the loss, as shares of its first value
_LOWER_RATE = 0.01
_LARGEST_INPUT = 10  # the root mean square of what a first layer should take


def debug(name: str, request: Request, store: RunStore, output: IO[str] | None) -> dict[str, Any]:
    """Examine the run's next batch, and write nothing. pdb prints to `output`, or to stdout.

    Returns what `debug --json` prints.
    """
    with scratch_trainer(name, request, store, _PLAIN_GRAPH) as (run, trainer):
        trainer.input.next_feeds()
        _stop_at_breakpoints(trainer, output)
        return _examine(run, trainer)


@contextlib.contextmanager
def scratch_trainer(
    name: str, request: Request, store: RunStore, trainer_keys: Sequence[str]
) -> Iterator[tuple[Run, ResumableTrainer]]:
    """Yield the run with these keys changed, and a trainer at its next batch that saves nothing."""
    keys = [*request.set, *(f"trainer.{key}" for key in trainer_keys)]
    request = dataclasses.replace(request, set=keys, dry_run=True, allow_changes=True)
    with store.claim(lock=False), contextlib.ExitStack() as held, determinism.explained():
        run = open_run(name, request, store, held)
        with built_trainer(run, run.next_phase() or run.plan.phases[-1]) as (config, trainer):
            trainer.restore(config, CheckpointState())
            log.info("%s", "\n".join(header(run, is_written=False)))
            config.data.reset_state()
            yield run, trainer


def _stop_at_breakpoints(trainer: ResumableTrainer, output: IO[str] | None) -> None:
    """Open each of the first tower's breakpoints. They need no op that comes after them."""
    points, towers = tf.compat.v1.get_collection(BREAKPOINTS), trainer.step.towers
    for point in points[: len(points) // len(towers)]:
        tensors = {name: value for name, value in point.tensors.items() if tf.is_tensor(value)}
        if any(tensor.graph is not trainer.sess.graph for tensor in tensors.values()):
            raise InputError(
                f"{point.code.co_filename}, line {point.line}: launcher.breakpoint is inside a "
                "cond, a loop or a tf.function. Move it out, or use tf.print there."
            )
        point.open(point.tensors | trainer.fetch_again(tensors), output)


def _examine(run: Run, trainer: ResumableTrainer) -> dict[str, Any]:
    step, tower = trainer.step, trainer.step.towers[0]
    variables = [own for own in tf.compat.v1.trainable_variables() if own.op.name in trainer.saved]
    layers = find_layers(tower.loss, tower.inputs, variables)
    measures = [{} if each.output is None else statistics_of(each.output) for each in layers]
    gradients = step.gradients()
    norms = {name: tf.norm(tf.cast(value, tf.float64)) for name, value in gradients.items()}
    measures, norms, metrics = trainer.fetch_again([measures, norms, step.step_metrics])
    loss = float(metrics[step.metric_names.index("loss")])
    trained = [own.op.name for own in variables if not tower.tower.is_frozen(own)]
    without = [name for name in trained if name not in norms]

    losses: list[float] = []
    findings, fault = [], None
    if not np.isfinite([loss, *norms.values()]).all():
        fault = first_fault([tower.loss, *gradients.values()], step.inputs, trainer.fetch_again)
        what = "A gradient is not finite." if math.isfinite(loss) else f"The loss is {loss}."
        findings.append(f"{what} {fault or ''}")
    if without:
        findings.append(
            f"These variables get no gradient, so they never learn: {', '.join(without)}. Look "
            "for tf.stop_gradient, an op without a gradient, or a result that is not used."
        )
    if not (is_built_in(type(run.model)) or run.start_from):  # Some weights expect large values.
        findings += _of_the_input(layers, trainer)
    if math.isfinite(loss) and not fault:
        losses, problem = _overfit(trainer)
        findings += [problem] if problem else []
    return {
        "loss": loss,
        "layers": [_row(layer, found, norms) for layer, found in zip(layers, measures)],
        "no_gradient": without,
        "first_not_finite": fault and fault.tensor.op.name,
        "overfit_losses": losses,
        "loss_fell": _fell(losses, _FALL),
        "findings": findings,
    }


def _row(layer: Layer, measured: dict[str, Any], norms: dict[str, float]) -> dict[str, Any]:
    own = [norms[variable.op.name] for variable in layer.variables if variable.op.name in norms]
    return {
        "name": layer.name,
        "shape": measured["shape"].tolist() if measured else None,
        "parameters": sum(variable.shape.num_elements() for variable in layer.variables),
        **{name: float(measured[name]) if measured else None for name in ("mean", "std", "zeros")},
        "gradient_norm": math.hypot(*own) if own else None,
    }


def _of_the_input(layers: list[Layer], trainer: ResumableTrainer) -> Iterator[str]:
    first = next((layer for layer in layers if layer.input is not None), None)
    if first and first.input.dtype.is_floating:  # type: ignore[union-attr]
        values = trainer.fetch_again(first.input)
        if np.sqrt(np.square(values, dtype=float).mean()) > _LARGEST_INPUT:
            yield (
                f"The first layer, {first.name}, takes values from {values.min():.3g} to "
                f"{values.max():.3g}. Scale them to about -1 to 1; for pixels, divide by 255."
            )


def _overfit(trainer: ResumableTrainer) -> tuple[list[float], str | None]:
    """Return the losses of training on the batch at the schedule's peak, and what is wrong.

    If that goes badly, a second attempt at a lower rate tells whether the rate is to blame.
    """
    phase, start = trainer.phase, trainer.variables()
    rate = None
    if phase.sets_learning_rate and "learning_rate" in start:
        steps = np.linspace(0, phase.epochs * phase.steps_per_epoch - 1, 1000).astype(int)
        rate = max(phase.value("learning_rate", step) for step in steps.tolist())
        trainer.assign({"learning_rate": np.array(rate)})
    losses = _losses(trainer)
    has_spiked = not np.max(losses) < losses[0] + _SPIKE * abs(losses[0])
    if trainer.step.num_objectives > 1 or (_fell(losses, 0.5) and not has_spiked):
        return losses, None  # The sum of opposed losses, such as a GAN's, need not fall.
    if rate:
        trainer.assign(start | {"learning_rate": np.array(rate * _LOWER_RATE)})
        slower = _losses(trainer)
        if _fell(slower, _FALL) and (has_spiked or not losses[-1] <= slower[-1]):
            return losses, (
                f"The learning rate of {rate:.3g} is too high: the loss reaches "
                f"{np.max(losses):.4g}, and ends at {losses[-1]:.4g}. At {rate * _LOWER_RATE:.3g} "
                f"it falls to {slower[-1]:.4g}. Lower model.learning_rate."
            )
    if _fell(losses, _FALL):
        return losses, None
    return losses, "The model does not learn one batch. Check its loss and model.learning_rate."


def _losses(trainer: ResumableTrainer) -> list[float]:
    """Train on the batch until it is learned, the loss is not finite, or `_STEPS` have passed."""
    losses: list[float] = []
    with contextlib.closing(Progress("overfitting", _STEPS)) as progress:
        while len(losses) < _STEPS and not _fell(losses, _LEARNED):
            signals.check()
            try:
                losses.append(trainer.train_again(len(losses)))
            except NotFinite:
                return [*losses, trainer.step_metrics["loss"]]
            progress.advance(note=f"loss {losses[-1]:.4g}")
    return losses


def _fell(losses: list[float], share: float) -> bool:
    return bool(losses) and losses[-1] < losses[0] - share * abs(losses[0])
