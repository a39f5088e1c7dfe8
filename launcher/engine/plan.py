"""A run's phases, with every number worked out."""

import dataclasses
import math
from collections.abc import Sequence

from launcher.checkpoint.records import TrainState
from launcher.config.trainer import Phase, Schedule, TrainerSettings
from launcher.core.errors import InputError, suggestion
from launcher.core.variables import matches
from launcher.engine.graph.custom_optimizer import base_rate
from launcher.models.base.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class Hyperparameter:
    """A value that `schedule` varies from `base`, and that is then multiplied by `scale`."""

    base: float
    schedule: Schedule
    scale: float = 1.0
    zero_from: float = math.inf  # the number of the phase's epochs after which it is 0


@dataclasses.dataclass(frozen=True)
class ResolvedPhase:
    """A phase, with the run's values where it gives none. A run without phases has one."""

    index: int
    epochs: int
    steps_per_epoch: int
    batch_size: int
    freeze: tuple[str, ...]
    hyperparameters: dict[str, Hyperparameter]  # learning_rate among them
    sets_learning_rate: bool  # false where a model's own optimiser keeps its own

    def value(self, name: str, step: int, factor: float = 1.0) -> float:
        """Return `factor` times a hyperparameter's value after `step` steps of this phase."""
        found, steps = self.hyperparameters[name], self.steps_per_epoch
        scheduled = found.schedule.value(step, found.base, steps, steps * self.epochs)
        return factor * found.scale * scheduled if step < found.zero_from * steps else 0.0


@dataclasses.dataclass(frozen=True)
class Plan:
    """The phases of a run, and the epoch after which it ends."""

    phases: list[ResolvedPhase]
    max_epochs: int

    def next_phase(self, state: TrainState) -> ResolvedPhase | None:
        """Return the first phase that has work left after `state`, or None if the run is over."""
        for phase in self.phases[state.phase :] if state.epochs < self.max_epochs else ():
            entered = state.in_phase(phase.index)
            if entered.epochs_in_phase < phase.epochs and not entered.phase_was_ended:
                return phase
        return None

    def examples_left(self, state: TrainState) -> int:
        """Count the examples from `state` to the run's end, if no phase stops early."""
        current = self.phases[state.phase]
        examples = -min(state.step_in_epoch, current.steps_per_epoch) * current.batch_size
        epochs_left, done = self.max_epochs - state.epochs, state.epochs_in_phase
        for phase in self.phases[state.phase :]:
            epochs = min(phase.epochs - done, epochs_left)
            examples += epochs * phase.steps_per_epoch * phase.batch_size
            epochs_left, done = epochs_left - epochs, 0
        return max(examples, 0)

    def last_epoch(self, state: TrainState) -> int:
        """Return the number of the epoch with which the current phase ends."""
        before = state.epochs - state.epochs_in_phase
        return min(before + self.phases[state.phase].epochs, self.max_epochs)


def make_plan(model: Experiment, train_size: int | None, towers: int) -> Plan:
    """Work out the plan of a run. Raises `InputError` for a recipe that cannot be followed.

    Args:
        model: Has the config.
        train_size: The number of training examples, if it is known.
        towers: The number of towers on all hosts.
    """
    settings = model.config.trainer
    phases = settings.phases or (Phase(epochs=settings.max_epochs or 1),)
    max_epochs = settings.max_epochs or sum(phase.epochs for phase in phases)
    if not train_size and not settings.steps_per_epoch:
        raise InputError(
            "trainer.steps_per_epoch: must be given, because the training dataflow has no length."
        )
    resolved: list[ResolvedPhase] = []
    for index, phase in enumerate(phases):
        batch_size = phase.batch_size or settings.batch_size
        key = f"trainer.phases.{index}.batch_size" if phase.batch_size else "trainer.batch_size"
        _check_batch(model, key, batch_size, towers)
        schedule = phase.schedule or settings.schedule
        was_set = any(earlier.sets_learning_rate for earlier in resolved)
        base = base_rate(model, phase, schedule, was_set)
        rate = Hyperparameter(
            base=model.settings.learning_rate if base is None else base,
            schedule=schedule,
            scale=batch_size / (settings.base_batch_size or batch_size),
        )
        epochs_left = max_epochs - sum(earlier.epochs for earlier in resolved)
        others = _scheduled_hyperparameters(model, epochs_left)
        is_last = index == len(phases) - 1
        resolved.append(
            ResolvedPhase(
                index=index,
                epochs=last_phase_epochs(phases, max_epochs) if is_last else phase.epochs,
                steps_per_epoch=settings.steps_per_epoch or max((train_size or 0) // batch_size, 1),
                batch_size=batch_size,
                freeze=settings.freeze if phase.freeze is None else phase.freeze,
                hyperparameters={"learning_rate": rate} | others,
                sets_learning_rate=base is not None,
            )
        )
    return Plan(resolved, max_epochs)


def last_phase_epochs(phases: Sequence[Phase], max_epochs: int | None) -> int:
    """Return the last phase's length. A larger `max_epochs` extends it, and none cuts it."""
    if not phases:
        return max_epochs or 1
    return max(phases[-1].epochs, (max_epochs or 0) - sum(phase.epochs for phase in phases[:-1]))


def check_patterns(settings: TrainerSettings, variable_names: list[str]) -> None:
    """Refuse a pattern that matches no variable, in whichever phase it stands."""
    keys = (
        "freeze",
        "weight_decay_patterns",
        "weight_decay_by_pattern",
        "learning_rate_multipliers",
    )
    by_key = {key: getattr(settings, key) for key in keys}
    for index, phase in enumerate(settings.phases):
        by_key[f"phases.{index}.freeze"] = phase.freeze or ()
    for key, patterns in by_key.items():
        for pattern in patterns:
            if not any(matches(name, (pattern,)) for name in variable_names):
                raise InputError(
                    f"trainer.{key}: {pattern} matches no variable. One is {variable_names[0]}."
                )


def _scheduled_hyperparameters(model: Experiment, epochs_left: int) -> dict[str, Hyperparameter]:
    """Return those of a phase that starts `epochs_left` epochs before the run's end."""
    schedules, known = model.config.trainer.schedules, model.hyperparameters
    if unknown := sorted(set(schedules) - set(known)):
        advice = suggestion(unknown[0], known) if known else "It declares none."
        raise InputError(
            f"trainer.schedules.{unknown[0]}: the model has no such hyperparameter. {advice}"
        )
    off = model.final_epochs_without()
    schedules = dict.fromkeys(off, Schedule()) | model.schedules() | schedules
    ends = {name: epochs_left - off[name] if name in off else math.inf for name in schedules}
    return {
        name: Hyperparameter(getattr(model.settings, name), schedule, zero_from=ends[name])
        for name, schedule in schedules.items()
    }


def _check_batch(model: Experiment, key: str, batch_size: int, towers: int) -> None:
    given = model.config.trainer.accumulation_steps
    accumulation_steps = 1 if given == "auto" else given
    microbatches = towers * accumulation_steps
    if batch_size % microbatches:
        over = "1 tower" if towers == 1 else f"{towers} towers"
        if accumulation_steps > 1:
            over += f" times trainer.accumulation_steps {accumulation_steps}"
        raise InputError(
            f"{key} {batch_size} cannot be split evenly over {over}. Make it a multiple of "
            f"{microbatches}."
        )
    model.check_batch(batch_size, batch_size // microbatches)
