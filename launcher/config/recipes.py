"""The sections of `trainer` that describe a training recipe."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from launcher.config.settings import MUTABLE_ON_RESUME, Count, NonNegative, Positive, Settings
from launcher.core.paths import Place


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return pattern


ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Pattern = Annotated[str, AfterValidator(_compiles)]
Patterns = Annotated[tuple[Pattern, ...], ONE_OR_MORE]

_KEYS_OF_SCHEDULE = {
    "constant": (),
    "piecewise": ("points",),
    "linear": ("points",),
    "step": ("milestones", "every", "factor"),
    "exponential": ("every", "factor"),
    "cosine": ("final",),
    "polynomial": ("final", "power"),
}


class Schedule(Settings):
    """A schedule gives a value for each step. Its times count from the start of the phase."""

    type: Literal[
        "constant", "piecewise", "linear", "step", "exponential", "cosine", "polynomial"
    ] = "constant"
    """The schedule, with the keys that it takes: constant; piecewise or linear (points); step
    (milestones or every, factor); exponential (every, factor); cosine (final); polynomial (final,
    power).
    """
    unit: Literal["epoch", "step"] = "epoch"
    """The unit of points, milestones, every and warmup."""
    points: tuple[tuple[NonNegative, float], ...] = ()
    """[time, value] pairs. piecewise holds each value from its time on; linear interpolates between
    them.
    """
    milestones: tuple[Positive, ...] = ()
    """The times at which step multiplies the value by factor."""
    every: Positive | None = None
    """The interval over which step or exponential multiplies the value by factor once."""
    factor: Positive = 0.1
    """The multiplier of step and exponential."""
    final: NonNegative = 0.0
    """The value that cosine and polynomial reach at the end."""
    power: Positive = 1.0
    """The exponent of polynomial."""
    warmup: NonNegative = 0.0
    """The length of the warm-up."""
    warmup_type: Literal["linear", "constant"] = "linear"
    """linear rises from warmup_from to the scheduled value; constant holds warmup_from."""
    warmup_from: NonNegative = 0.0
    """Where the warm-up starts, as a fraction of the scheduled value."""

    @model_validator(mode="after")
    def _check_keys_of_type(self) -> Self:
        for name in sorted({name for names in _KEYS_OF_SCHEDULE.values() for name in names}):
            if (
                name not in _KEYS_OF_SCHEDULE[self.type]
                and getattr(self, name) != Schedule.model_fields[name].default
            ):
                raise ValueError(
                    f"{name} has no effect with type {self.type}; remove it, or choose another type"
                )
        if self.type in ("piecewise", "linear") and not self.points:
            raise ValueError(f"type {self.type} needs points")
        if any(earlier[0] >= later[0] for earlier, later in zip(self.points, self.points[1:])):
            raise ValueError("the times of points must increase")
        if self.type == "step" and bool(self.milestones) == bool(self.every):
            raise ValueError("type step needs either milestones or every")
        if self.type == "exponential" and not self.every:
            raise ValueError("type exponential needs every")
        if self.warmup and self.warmup_type == "constant" and not self.warmup_from:
            raise ValueError("warmup_type constant needs a warmup_from above 0")
        return self

    def value(self, step: int, base: float, steps_per_epoch: int, total_steps: int) -> float:
        """Return the value for the next update.

        Args:
            step: The number of updates that the phase has finished.
            base: The unscheduled value, such as model.learning_rate.
            steps_per_epoch: The updates in one epoch.
            total_steps: The updates in the whole phase.
        """
        unit = steps_per_epoch if self.unit == "epoch" else 1
        time = step / unit
        value = self._without_warmup(time, base, total_steps / unit)
        if time >= self.warmup:
            return value
        progress = time / self.warmup if self.warmup_type == "linear" else 0.0
        return value * (self.warmup_from + (1 - self.warmup_from) * progress)

    def _without_warmup(self, time: float, base: float, end: float) -> float:
        if self.points:
            start, value = [(0.0, base), *(point for point in self.points if point[0] <= time)][-1]
            following = next((point for point in self.points if point[0] > time), None)
            if self.type == "linear" and following:
                value += (following[1] - value) * (time - start) / (following[0] - start)
            return value
        if self.every:
            periods = time // self.every if self.type == "step" else time / self.every
            return base * self.factor**periods
        if self.milestones:
            return base * self.factor ** sum(time >= milestone for milestone in self.milestones)
        if self.type == "constant" or end <= self.warmup:
            return base
        done = min(max((time - self.warmup) / (end - self.warmup), 0.0), 1.0)
        left = (
            (1 + math.cos(math.pi * done)) / 2
            if self.type == "cosine"
            else (1 - done) ** self.power
        )
        return self.final + (base - self.final) * left


class Phase(Settings):
    """A phase of a run starts with a fresh optimiser. A null key takes the run's value."""

    epochs: Count
    """The length of the phase, in epochs."""
    batch_size: Count | None = None
    """The total batch size of the phase."""
    learning_rate: Positive | None = None
    """The base learning rate of the phase."""
    schedule: Schedule | None = None
    """The learning-rate schedule of the phase."""
    freeze: Patterns | None = None
    """Regular expressions for the variables that the phase does not train."""


class Distillation(Settings):
    """Distillation trains on the logits of a frozen teacher (Hinton et al. 2015)."""

    teacher: Annotated[Place | None, MUTABLE_ON_RESUME] = None
    """The teacher's run folder or checkpoint, which is copied into this run. null: no teacher."""
    temperature: Positive = 4.0
    """Both models' logits are divided by this."""
    weight: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The weight of the teacher's term in the loss, from 0 to 1."""


class EarlyStoppingSettings(Settings):
    """Early stopping ends a phase when the model's best-checkpoint metric stops improving."""

    patience: Count | None = None
    """Stop after this many evaluations in a row without improvement. null: never."""
    min_delta: NonNegative = 0.0
    """The smallest change that counts as an improvement."""


class Notifications(Settings):
    """These keys say what is sent to the webhook in the variable LAUNCHER_WEBHOOK_URL."""

    every_epochs: Count | None = None
    """Also send statistics at this interval. null: send only on finish, failure and preemption."""
    stats: Annotated[tuple[str, ...], ONE_OR_MORE] = ()
    """The names in stats.json to send. []: the loss and the validation metrics."""
