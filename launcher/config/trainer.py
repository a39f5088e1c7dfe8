"""The `trainer` section, composed from one class for each subject. Its keys stay flat."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from launcher.config.aliases import Alias
from launcher.config.recipes import (
    ONE_OR_MORE,
    Distillation,
    EarlyStoppingSettings,
    Notifications,
    Pattern,
    Patterns,
    Phase,
    Schedule,
)
from launcher.config.settings import (
    MUTABLE_ON_RESUME,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Settings,
)
from launcher.core.paths import Place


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
    sync_batch_norm: bool = False
    """Compute BatchNorm's statistics over all towers and hosts, not for each tower alone."""
    cluster_timeout_seconds: Annotated[Positive, MUTABLE_ON_RESUME] = 300
    """How long a host waits for another, at start-up or in a step, before it fails."""


class _Checkpoints(Settings):
    """These keys say when the run saves and evaluates, and what it keeps."""

    checkpoint_every_steps: Annotated[Count | None, MUTABLE_ON_RESUME] = None
    """Also save at this interval of steps. The end of every epoch is always saved."""
    checkpoint_every_seconds: Annotated[Positive | None, MUTABLE_ON_RESUME] = 600
    """Save when the last checkpoint is this old. null: never save by the clock."""
    max_to_keep: Annotated[Count, MUTABLE_ON_RESUME] = 3
    """How many of the newest checkpoints to keep, in addition to the best one."""
    eval_every_epochs: Count = 1
    """Evaluate at this interval of epochs, and at the end of each phase."""
    num_examples_to_generate: Annotated[Natural, MUTABLE_ON_RESUME, Alias("num_summary_images")] = (
        16
    )
    """Examples in each epoch's image summaries. 0: no image summaries."""


class _Optimizer(Settings):
    """These keys define the update rule."""

    optimizer: Literal["adam", "adamw", "momentum", "nesterov", "rmsprop"] = "adam"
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
    precision: Literal["float32", "float16", "bfloat16"] = "float32"
    """The dtype of activations in training. Weights and evaluation stay float32."""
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
    """Knowledge distillation from a teacher, for models that report logits."""


class _CodeModels(Settings):
    """These keys are for pixelcnn and embedding, which train on a VQ-VAE's codes."""

    vqvae_checkpoint_path: Annotated[Place | None, MUTABLE_ON_RESUME] = None
    """The VQ-VAE that pixelcnn and embedding build on: a run or a checkpoint. null: runs/vqvae."""
    items_per_batch: Annotated[Count | None, Alias("classes_per_batch")] = None
    """Classes in a triplet batch. null: as many as fit into batch_size."""
    images_per_item: Annotated[Count | None, Alias("images_per_class")] = None
    """Images of each class in a triplet batch. null: 8."""


class _Monitoring(Settings):
    """These keys watch the run without changing it."""

    log_every_steps: Annotated[Natural | None, MUTABLE_ON_RESUME] = 50
    """Add a point to the step curves at this interval of steps. 0 or null: no step curves."""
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
        if self.weight_decay_patterns and not self.weight_decay:
            yield "trainer.weight_decay_patterns needs a trainer.weight_decay above 0"
        if self.xla and self.sync_batch_norm:
            yield "trainer.xla cannot compile the reductions of trainer.sync_batch_norm; keep one"
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            yield "trainer.profile_steps should be [first, last], in that order"
