"""`debug --find-rate`: the learning-rate range test of Smith 2017."""

import contextlib
import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from launcher.assembly.request import Request
from launcher.checkpoint.store import RunStore
from launcher.core import signals
from launcher.core.arrays import Array
from launcher.core.console import Progress
from launcher.core.errors import InputError
from launcher.core.files import write_outputs
from launcher.engine.debug import scratch_trainer
from launcher.engine.trainers.base import NotFinite, ResumableTrainer

_RATES = np.geomspace(1e-7, 10, 161)  # one for each step
_SMOOTHING = 4  # steps on either side
_BLOWN_UP = 3  # the rise of the loss that ends the test, as a multiple of its first value
_LEAST_FALL = 1.5  # of the smoothed loss, in standard deviations of the first steps' losses
_FIRST_STEPS = 20
_BELOW_THE_MINIMUM = 10


def find_rate(name: str, request: Request, store: RunStore, chart: Path) -> dict[str, Any]:
    """Train on new batches at a growing rate, draw the loss, and return what --json prints.

    Rates are values of model.learning_rate, before any scaling by the batch size.
    """
    with scratch_trainer(name, request, store, ["on_non_finite=fail"]) as (_, trainer):
        if not (trainer.step.follows_the_rate and "learning_rate" in trainer.saved):
            raise InputError(
                "--find-rate sets the learning rate, but the model's own optimiser keeps its own. "
                "Let model.learning_rate set it."
            )
        present = trainer.phase.hyperparameters["learning_rate"]
        losses = _losses(trainer, present.scale)
    rates, smooth = _RATES[: len(losses)], _smoothed(losses)
    lowest, suggested = int(np.argmin(smooth)), None
    advice = "The loss did not fall at any rate. Find the cause with debug, without --find-rate."
    first = losses[:_FIRST_STEPS]
    if smooth[lowest] < np.mean(first) - _LEAST_FALL * np.std(first):
        suggested = float(f"{rates[lowest] / _BELOW_THE_MINIMUM:.2g}")
        advice = (
            f"The loss is lowest at a rate of {rates[lowest]:.2g}. Try a tenth of that, in place "
            f"of {present.base:g}: --set model.learning_rate={suggested:g}"
        )
    write_outputs({chart: _chart(rates, losses, smooth, present.base, suggested)})
    return {"rates": rates.tolist(), "losses": losses, "suggested": suggested, "advice": advice}


def _losses(trainer: ResumableTrainer, scale: float) -> list[float]:
    """Return the loss of each step, until it has blown up."""
    losses: list[float] = []
    with contextlib.closing(Progress("range test", len(_RATES))) as progress:
        for rate in _RATES:
            signals.check()
            trainer.input.next_feeds()
            trainer.assign({"learning_rate": np.array(rate * scale)})
            try:
                losses.append(trainer.train_again(len(losses)))
            except NotFinite:
                if not losses:
                    raise
                break
            progress.advance(note=f"rate {rate:.2g}, loss {losses[-1]:.4g}")
            start = np.mean(losses[:_FIRST_STEPS])
            if np.median(losses[-_SMOOTHING:]) > start + _BLOWN_UP * abs(start):
                break
    return losses


def _smoothed(losses: list[float]) -> Array:
    """Average around each step. A trailing average would put the minimum at too high a rate."""
    windows = (losses[max(at - _SMOOTHING, 0) : at + _SMOOTHING + 1] for at in range(len(losses)))
    return np.array([math.fsum(window) / len(window) for window in windows])


def _chart(
    rates: Array, losses: list[float], smooth: Array, present: float, suggested: float | None
) -> bytes:
    from matplotlib.figure import Figure

    figure, file = Figure(figsize=(7, 4), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    axes.plot(rates, losses, color="lightgray", label="each batch")
    axes.plot(rates, smooth, label="smoothed")
    axes.axvline(present, color="gray", linestyle=":", label=f"the config's, {present:g}")
    if suggested:
        axes.axvline(suggested, color="tab:green", label=f"suggested, {suggested:g}")
    low, high = min(losses), max(losses[:_FIRST_STEPS])
    margin = 0.1 * (high - low) or 1
    axes.set(xscale="log", ylim=(low - margin, high + 3 * margin))
    axes.set(xlabel="model.learning_rate", ylabel="training loss")
    axes.legend(loc="lower left")
    figure.savefig(file, format="png", dpi=120)
    return file.getvalue()
