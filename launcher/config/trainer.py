"""The `trainer` section, composed of one class for each subject, and its nested sections."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from launcher.config.settings import (
    MUTABLE_ON_RESUME,
    Alias,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Settings,
)
from launcher.core.environment import Place, WeightsSource

ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])

_ENOUGH_FOR_BATCH_NORM = 32  # examples, as in the usual ImageNet recipe (Goyal et al. 2017)
_KEYS_OF_SCHEDULE = {
    "constant": (),
    "piecewise": ("points",),
    "linear": ("points",),
    "step": ("milestones", "every", "factor"),
    "exponential": ("every", "factor"),
    "cosine": ("final",),
    "polynomial": ("final", "power"),
}


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return pattern


Pattern = Annotated[str, AfterValidator(_compiles)]
Patterns = Annotated[tuple[Pattern, ...], ONE_OR_MORE]
OptimizerName = Literal["adam", "adamw", "momentum", "nesterov", "rmsprop"]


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
    optimizer: OptimizerName | None = None
    """The optimiser of the phase."""
    weight_decay: NonNegative | None = None
    """The weight decay of the phase. adamw usually takes a far larger one than the others."""
    freeze: Patterns | None = None
    """Regular expressions for the variables that the phase does not train."""


class Distillation(Settings):
    """Distillation trains on a frozen teacher's logits (Hinton et al. 2015) or detections."""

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


class _Loop(Settings):
    """These keys set the batches, the run's length and its seed."""

    batch_size: Count = 32
    """Examples per update, in total over all devices and hosts."""
    eval_batch_size: Annotated[Count | None, MUTABLE_ON_RESUME] = None
    """Examples that a host evaluates at once. It does not change the result. null: the training
    batch size or, with masks, as many of those images as fit into model.tile_size.
    """
    steps_per_epoch: Count | None = None
    """Updates per epoch. null: one pass over the training data."""
    max_epochs: Annotated[Count | None, MUTABLE_ON_RESUME] = 10
    """The length of the run. Raise it to extend a finished run. null: the sum of the phases."""
    seed: Natural = 0
    """The seed of the initial weights, the data order, augmentation and all other randomness."""


class _Devices(Settings):
    """These keys choose the trainer, its devices and its threads."""

    type: Annotated[
        Literal["auto", "simple", "replicated", "parameter-server"], MUTABLE_ON_RESUME
    ] = "auto"
    """The trainer; --trainer sets it. auto: simple on one device, replicated on several."""
    num_gpus: Annotated[Natural | None, MUTABLE_ON_RESUME] = None
    """The number of GPUs to use on each host; --gpus names them. null: all that are visible."""
    cpu_towers: Annotated[Count | None, MUTABLE_ON_RESUME] = None
    """Train on this many logical CPU devices, as if they were GPUs."""
    num_parallel: Annotated[Natural | None, MUTABLE_ON_RESUME, Alias("num_workers")] = None
    """Workers that load data. They do not change the result. null: one per usable CPU."""
    worker_processes: Annotated[bool | None, MUTABLE_ON_RESUME] = None
    """Whether the workers that load training data are forked processes, and not threads. null: for
    the built-in data formats, with two or more workers.
    """
    num_threads: Annotated[Count | None, MUTABLE_ON_RESUME] = None
    """TensorFlow's intra-op threads. null: one per usable CPU."""
    deterministic: Annotated[bool, MUTABLE_ON_RESUME] = True
    """Allow only what repeats bit for bit: deterministic kernels on GPUs, and random ops that can
    be keyed by the step or the example.
    """
    sync_batch_norm: bool | None = None
    """Compute BatchNorm's statistics over all towers and hosts, not for each tower alone. null: if
    a tower gets fewer than 32 examples at a time, and xla is off.
    """
    cluster_timeout_seconds: Annotated[Positive, MUTABLE_ON_RESUME] = 300
    """How long a host waits for another, at start-up or in a step, before it fails."""


class _Checkpoints(Settings):
    """These keys say when the run saves and evaluates, and what it keeps."""

    checkpoint_every_steps: Annotated[Count | None, MUTABLE_ON_RESUME] = None
    """Also save at this interval of steps. The end of every epoch is always saved."""
    checkpoint_every_seconds: Annotated[Positive | Literal["auto"] | None, MUTABLE_ON_RESUME] = (
        "auto"
    )
    """Save when the last checkpoint is this old. auto: as often as 1% of the time allows, from
    every 15 to every 600 seconds. null: never save by the clock.
    """
    max_to_keep: Annotated[Count, MUTABLE_ON_RESUME] = 3
    """How many of the newest checkpoints to keep, in addition to the best one."""
    keep_every_epochs: Annotated[Count | None, MUTABLE_ON_RESUME] = None
    """Also keep the checkpoint of every so many epochs, for good."""
    eval_every_epochs: Count = 1
    """Evaluate at this interval of epochs, and at the end of each phase."""
    num_examples_to_generate: Annotated[Natural, MUTABLE_ON_RESUME, Alias("num_summary_images")] = (
        16
    )
    """Examples in each epoch's image summaries. 0: no image summaries."""


class _Optimizer(Settings):
    """These keys define the update rule."""

    optimizer: OptimizerName = "adam"
    """The optimiser: adam, adamw, momentum, nesterov or rmsprop."""
    momentum: Fraction = 0.9
    """The momentum of momentum, nesterov and rmsprop, and Adam's beta1."""
    beta2: Fraction = 0.999
    """The decay of the mean squared gradient in adam, adamw and rmsprop."""
    epsilon: Positive = 1e-8
    """The constant that is added to the square root of the mean squared gradient."""
    weight_decay: NonNegative = 0.0
    """The L2 penalty: this times the weight is added to the gradient. adamw decouples it from the
    gradient, and multiplies it by the learning rate.
    """
    weight_decay_patterns: Patterns = ()
    """Regular expressions for the variables that decay. []: all but biases and norm parameters."""
    weight_decay_by_pattern: dict[Pattern, NonNegative] = {}
    """A weight decay for the variables that match each regular expression, in place of the above.
    The first match counts.
    """
    learning_rate_multipliers: dict[Pattern, NonNegative] = {}
    """A learning-rate factor for the variables that match each regular expression. The first match
    counts.
    """
    freeze: Patterns = ()
    """Regular expressions for the variables that are not trained. A frozen BatchNorm keeps its
    statistics.
    """
    clip_value: Positive | None = None
    """Clip each element of the reduced gradient to this absolute value."""
    clip_norm: Positive | None = None
    """Clip the reduced gradient to this global norm."""


class _Schedules(Settings):
    """These keys vary training over time."""

    schedule: Schedule = Schedule()
    """The learning-rate schedule."""
    schedules: dict[str, Schedule] = {}
    """A schedule for each other hyperparameter that the model declares, by name."""
    base_batch_size: Count | None = None
    """Multiply every learning rate by batch_size / base_batch_size."""
    phases: tuple[Phase, ...] = ()
    """Training phases that run one after the other."""
    early_stopping: EarlyStoppingSettings = EarlyStoppingSettings()
    """When to end a phase, or the run, early."""


class _Performance(Settings):
    """These keys trade memory, speed and precision."""

    accumulation_steps: Annotated[Count | Literal["auto"], MUTABLE_ON_RESUME] = 1
    """Split each batch into this many micro-batches and accumulate gradients, to save memory.
    auto: into more whenever a step runs out of memory.
    """
    precision: Literal["float32", "float16", "bfloat16", "auto"] = "float32"
    """The dtype of activations in training. Weights and evaluation stay float32.
    auto: bfloat16 if the run's first machine has instructions for it, and else float32.
    """
    tf32: Annotated[bool, MUTABLE_ON_RESUME] = True
    """On Ampere and later GPUs, train with TensorFloat-32: products keep 10 bits of mantissa.
    Evaluation never does.
    """
    loss_scale: Positive | None = None
    """A fixed loss scale for float16. null: dynamic loss scaling."""
    prefetch_to_device: Annotated[bool | None, MUTABLE_ON_RESUME] = None
    """Copy the next batch to the devices while a step computes. null: on GPUs only."""
    recompute: Annotated[bool, MUTABLE_ON_RESUME] = False
    """Recompute residual blocks in the backward pass (gradient checkpointing), to save memory."""
    xla: Annotated[bool, MUTABLE_ON_RESUME] = False
    """Compile the towers with XLA."""
    fast_cpu_kernels: Annotated[bool, MUTABLE_ON_RESUME] = True
    """On a CPU, compute some layers in faster ways, such as Winograd's convolution, which
    round differently. false: always call TensorFlow's own op, as on a GPU.
    """


class _Recovery(Settings):
    """These keys say what follows a step whose loss or gradient is not finite."""

    on_non_finite: Literal["fail", "skip", "rollback"] = "fail"
    """fail: end the run. skip: leave out that step's update. rollback: go back to the start of the
    epoch, with a lower learning rate.
    """
    max_skipped_steps: Annotated[Count, MUTABLE_ON_RESUME] = 100
    """How many updates skip may leave out in the whole run."""
    max_rollbacks: Annotated[Count, MUTABLE_ON_RESUME] = 3
    """How often rollback may go back in the whole run."""
    rollback_factor: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Each rollback multiplies the learning rate by this, unless a bad batch was its cause."""


class _Weights(Settings):
    """These keys say which weights are evaluated, and how other models' weights are used."""

    moving_average_decay: Fraction | None = None
    """Evaluate an exponential moving average (EMA) of the weights, with this decay."""
    precise_batch_norm_steps: Count | None = None
    """Before evaluating, re-estimate BatchNorm's statistics over this many training batches."""
    strict_load: Annotated[bool, MUTABLE_ON_RESUME] = True
    """false: --load skips variables that are missing or have the wrong shape, and lists them."""
    distillation: Distillation = Distillation()
    """Knowledge distillation from a teacher, for detectors and models that report logits."""


class _CodeModels(Settings):
    """These keys are for the experiments that train on the codes or the latents of a tokenizer."""

    vqvae_checkpoint_path: Annotated[WeightsSource | None, MUTABLE_ON_RESUME] = None
    """The tokenizer: a run, a checkpoint, or diffusers' AutoencoderKL or VQModel, as a folder or as
    hf:OWNER/NAME. null: runs/vqvae, but for diffusion none.
    """
    items_per_batch: Annotated[Count | None, Alias("classes_per_batch")] = None
    """Classes in a triplet batch. null: as many as fit into batch_size."""
    images_per_item: Annotated[Count | None, Alias("images_per_class")] = None
    """Images of each class in a triplet batch. null: 8."""


class _Monitoring(Settings):
    """These keys watch the run without changing it."""

    log_every_steps: Annotated[Natural | None, MUTABLE_ON_RESUME] = 50
    """Add a point to the step curves at this interval of steps. 0 or null: no step curves."""
    histogram_every_steps: Annotated[Count | None, MUTABLE_ON_RESUME] = None
    """Send histograms of the weights and their gradients to TensorBoard at this interval of steps,
    and the graph with the first. null: neither.
    """
    trackers: Annotated[tuple[Literal["mlflow", "wandb"], ...], ONE_OR_MORE, MUTABLE_ON_RESUME] = ()
    """Also send the config, curves, pictures and scores to these: mlflow, wandb."""
    notifications: Annotated[Notifications, MUTABLE_ON_RESUME] = Notifications()
    """Messages to a webhook."""
    profile_steps: Annotated[tuple[Count, Count] | None, MUTABLE_ON_RESUME] = None
    """[first, last]: trace these steps for TensorBoard's profiler."""


# pydantic lists the fields of the last base first, so the bases are in reverse order.
class TrainerSettings(
    _Monitoring,
    _CodeModels,
    _Weights,
    _Recovery,
    _Performance,
    _Schedules,
    _Optimizer,
    _Checkpoints,
    _Devices,
    _Loop,
):
    """The keys of `trainer`, which are the same for every experiment."""

    def syncs_batch_norm(self, microbatch_size: int) -> bool:
        """Return whether towers that get this many examples at a time share their statistics."""
        if self.sync_batch_norm is None:
            return microbatch_size < _ENOUGH_FOR_BATCH_NORM and not self.xla
        return self.sync_batch_norm

    def in_phase(self, index: int) -> Self:
        """Return these settings with the optimiser and the weight decay of a phase."""
        keys = {"optimizer", "weight_decay"}
        own = self.phases[index].model_dump(include=keys, exclude_none=True) if self.phases else {}
        return self.model_copy(update=own)

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        conflicts = list(self._conflicts())
        if conflicts:
            raise ValueError(". ".join(conflicts))
        return self

    def _conflicts(self) -> Iterator[str]:
        """Yield a message for each combination of keys that cannot work."""
        if not (self.max_epochs or self.phases):
            yield "trainer.max_epochs is null and trainer.phases is empty; give one"
        if self.num_gpus and self.cpu_towers:
            yield "trainer.num_gpus and trainer.cpu_towers are both given; keep one"
        towers = max(self.num_gpus or 0, self.cpu_towers or 0)
        if self.type == "simple" and towers > 1:
            key = "num_gpus" if self.num_gpus else "cpu_towers"
            yield (
                f"trainer.type simple runs one tower, but trainer.{key} is {towers}; "
                "choose replicated or parameter-server"
            )
        if self.clip_value and self.clip_norm:
            yield "trainer.clip_value and trainer.clip_norm are both given; keep one"
        if self.loss_scale and self.precision != "float16":
            yield "trainer.loss_scale needs trainer.precision float16"
        decays = [self.weight_decay, *(phase.weight_decay for phase in self.phases)]
        if self.weight_decay_patterns and not any(decays):
            yield "trainer.weight_decay_patterns needs a trainer.weight_decay above 0"
        if self.xla and self.sync_batch_norm:
            yield "trainer.xla cannot compile the reductions of trainer.sync_batch_norm; keep one"
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            yield "trainer.profile_steps should be [first, last], in that order"
