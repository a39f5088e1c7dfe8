"""The records that a run stores: its manifest, its status and the state in each checkpoint.

Field names are the stored JSON keys. `migrations` brings what older runs stored into this form.
"""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Self

import pydantic

from launcher.config.trees import Tree, merge
from launcher.core.arrays import Weights

FORMAT = 3
DECISIONS = "launcher.decisions"  # their key in a checkpoint's state
TUNED = "launcher.tuned"  # the same, of the settings that validation has chosen

PAUSED, DIVERGED = "paused by its sweep", "diverged: "  # a status's reason, and the start of one

Row = dict[str, Any]  # one epoch of stats.json


def is_detail(stat: str, row: Row) -> bool:
    """Tell a figure of one class or one size, or an interval's end, from the row's main ones."""
    whole, _, ending = stat.rpartition("_")
    return "/" in stat or (whole in row and ending in ("low", "high", "small", "medium", "large"))


def interval_in(row: Row, stat: str) -> str:
    """Return a statistic's 95% interval in words, or "" if the row has none."""
    low, high = row.get(f"{stat}_low"), row.get(f"{stat}_high")
    return "" if low is None or high is None else f"{low:.3g} to {high:.3g}"


class Record(pydantic.BaseModel):
    """A stored JSON object. It keeps unknown keys, and writes only the keys that it got."""

    model_config = pydantic.ConfigDict(frozen=True, extra="allow", defer_build=True)

    def stored(self) -> dict[str, Any]:
        """Return the record as plain JSON values."""
        return self.model_dump(by_alias=True, exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @property
    def is_empty(self) -> bool:
        return not self.model_fields_set


# The manifest


class Criterion(Record):
    """The metric that selects the best checkpoint, and whether `min` or `max` wins."""

    metric: str | None
    mode: str


class DataFingerprint(Record):
    """A digest and the size of each split."""

    train: str
    train_examples: int | None
    val: str | None
    val_examples: int | None
    record: str | None = None  # the digest of the run's list of examples, if its data is files


class ModelRecord(Record):
    """What rebuilds a model from its weights. An exported .npz and each frozen model have one."""

    experiment: str | None = None
    config: Tree = {}
    class_names: list[str] = []
    upstream: dict[str, "ModelRecord"] = {}  # the frozen models inside, by role
    source: str | None = None  # the fingerprint of the user's code
    source_files: dict[str, str] | None = None  # the same for each of its files and classes
    optimizer_state: list[str] = []  # a custom optimiser's variables outside optimizer/
    global_step: int = 0
    val_fingerprint: str | None = None


class Change(NamedTuple):
    """One way in which a start differs from the one before. The manifest stores it as text."""

    subject: str
    before: Any = None
    after: Any = None
    is_sentence: bool = False  # whether the subject says it all

    def __str__(self) -> str:
        if self.is_sentence:
            return self.subject
        if self.before is None and self.after is None:
            return f"{self.subject} has changed since the last start"
        return f"{self.subject}: was {self.before}, is now {self.after}"


class Start(Record):
    """One start of a run. Its other keys are the versions and the hardware that it ran on."""

    time: float
    global_step: int
    command: list[str] = []
    changes: list[str] = []  # for people to read
    slurm_job: str | None = None
    git: dict[str, Any] | None = None  # of a custom model's folder, or else of the working folder


class ForkPoint(Record):
    """The run and the step that a fork began from."""

    run: str
    global_step: int
    given_as: list[str]  # the spellings of --fork that name it


class ForkOrigin(Record):
    """Where a fork comes from."""

    config: Tree  # the parent's, which the user's overrides at every start
    lineage: list[ForkPoint]  # the oldest ancestor first


class Manifest(Record):
    """manifest.json: what the run is, as of its latest start."""

    launcher_format: int
    run_id: str  # by which trackers know it
    experiment: str
    source: str | None = None
    source_files: dict[str, str] | None = None
    data: DataFingerprint
    class_names: list[str]
    best: Criterion
    implied: Tree = {}  # config keys from --load and the recipe, which the user's config overrides
    upstream: dict[str, ModelRecord] = {}
    dependencies: dict[str, str] | None = None  # a digest of each upstream model but the teacher
    free: list[str] = []  # keys that only say where the data is, or limit memory
    training_only: list[str] = []  # keys that evaluation never reads
    call_base_init: bool = True  # whether the `__init__` of an existing ModelDesc is called
    fork: ForkOrigin | None = None
    starts: list[Start]


# A checkpoint


@dataclasses.dataclass
class TrainState:
    """The work that a run has finished."""

    global_step: int = 0
    examples: int = 0  # the position in the stream of examples
    epochs: int = 0  # counts an epoch once it has been evaluated
    step_in_epoch: int = 0  # equals the epoch's length while only its evaluation is left
    phase: int = 0
    epochs_in_phase: int = 0
    stopped_early: bool = False  # applies to the current phase

    @property
    def phase_was_ended(self) -> bool:
        """Whether the phase has stopped early, and its last epoch has been evaluated."""
        return self.stopped_early and not self.step_in_epoch

    def finish_step(self, batch_size: int) -> None:
        self.global_step += 1
        self.step_in_epoch += 1
        self.examples += batch_size

    def finish_epoch(self) -> None:
        self.epochs += 1
        self.epochs_in_phase += 1
        self.step_in_epoch = 0

    def in_phase(self, phase: int) -> Self:
        """Return a copy that is in `phase`: at its start, unless this state is in it already."""
        if phase == self.phase:
            return dataclasses.replace(self)
        return dataclasses.replace(self, phase=phase, epochs_in_phase=0, stopped_early=False)


@dataclasses.dataclass
class Decisions:
    """What the launcher has decided by itself to keep a run going."""

    # After running out of memory
    accumulation_steps: int = 1
    accumulation_phase: int = 0  # the phase that needed them
    eval_batch_size: int | None = None  # the limit for one device

    # After a loss or a gradient that was not finite
    skipped_steps: int = 0
    skipped_in_epoch: int = 0
    rollbacks: int = 0
    rolled_back_from: list[int] = dataclasses.field(default_factory=list)  # steps of this epoch
    # Steps that failed again, while it is unknown whether the batch or the weights are at fault
    suspects: list[int] = dataclasses.field(default_factory=list)
    bad_batches: list[int] = dataclasses.field(default_factory=list)  # steps where the batch is
    rate_factor: float = 1.0
    epoch_start: int | None = None  # the step that a rollback would go back to, if one may come


class Best(Record):
    """The best score so far. `name` is the prefix of that checkpoint's copy."""

    name: str
    stat: str
    value: float
    global_step: int
    epoch_num: int


class HistoryPosition(Record):
    """How far the run's logs went when a checkpoint was saved."""

    epochs: int = 0  # the number of rows in stats.json
    checksum: int = 0  # of those rows
    ends: dict[str, tuple[int, int]] = {}  # the last segment of each log, and its size
    open_row: Row = {}  # what the unfinished epoch has logged
    pictures: list[str] = []  # the names that the run's pictures have
    rows: list[Row] | None = None  # `history.with_rows` reads them from the folder


class Provenance(ModelRecord):
    """What a checkpoint was trained under. After --allow-changes, the manifest differs from it."""

    validation: str | None = None  # the fingerprint of the validation examples
    data_record: str | None = None  # as `DataFingerprint.record`
    best: Criterion | None = None
    dependencies: dict[str, str] | None = None
    data_notice: str = ""  # why unchanged files may now give other examples

    @classmethod
    def of(cls, manifest: Manifest, config: Tree) -> Self:
        """Return the provenance of a checkpoint that is saved under this manifest and config."""
        return cls(
            config=config,
            validation=manifest.data.val,
            data_record=manifest.data.record,
            class_names=manifest.class_names,
            upstream=manifest.upstream,
            source=manifest.source,
            source_files=manifest.source_files,
            best=manifest.best,
            dependencies=manifest.dependencies,
        )

    def scores_compare_with(self, manifest: Manifest, config: Tree) -> bool:
        """Return whether the checkpoint's scores mean the same as those the run would give now.

        They need the same data and code, and the same value of each key that evaluation may read.
        """
        harmless = {"model.learning_rate", *manifest.free, *manifest.training_only}
        return (
            (self.validation, self.source) == (manifest.data.val, manifest.source)
            and self.best == manifest.best
            and manifest.dependencies in (None, self.dependencies)
            and (self.source_files or {}).items() <= (manifest.source_files or {}).items()
            and all(
                config[section].get(key, value) == value or f"{section}.{key}" in harmless
                for section in ("dataset", "model")
                for key, value in self.config.get(section, {}).items()
            )
        )

    def config_for_use(self, manifest: Manifest, config: Tree) -> Tree:
        """Return the checkpoint's config, with the run's present data path and memory limits."""
        used = self.config
        for section, _, key in (name.partition(".") for name in manifest.free):
            if key in config[section]:
                used = merge(used, {section: {key: config[section][key]}})
        return used


class CheckpointState(Record):
    """All that a checkpoint holds beside its variables. It is empty for a new run.

    Each other key holds the state of the callback with that `state_name`.
    """

    cursor: TrainState = pydantic.Field(default_factory=TrainState)
    decisions: Decisions = pydantic.Field(default_factory=Decisions, alias="launcher.decisions")
    best: Best | None = None
    tuned: Tree = pydantic.Field(default_factory=dict, alias="launcher.tuned")  # keys of `model`
    history: HistoryPosition = pydantic.Field(default_factory=HistoryPosition)
    made_under: Provenance = pydantic.Field(default_factory=Provenance)

    @property
    def step(self) -> int:
        return self.cursor.global_step


class Snapshot(NamedTuple):
    """A checkpoint in memory: all that a run needs to resume."""

    arrays: Weights  # the variables, by name
    state: CheckpointState


@dataclasses.dataclass(frozen=True)
class ResumeState:
    """What earlier starts left, or what a new fork takes from its parent. Empty for a new run."""

    manifest: Manifest | None = None
    config: Tree = dataclasses.field(default_factory=dict)  # of the latest start
    state: CheckpointState = dataclasses.field(default_factory=CheckpointState)
    arrays: Weights = dataclasses.field(default_factory=dict)
    run_id: str = ""  # a run has one even before its first checkpoint
    is_new_fork: bool = False
    inherited: Path | None = None  # a new fork's first files, on the chief only
    examples: bytes = b""  # the file of the manifest's list of examples


class Status(Record):
    """status.json: how the run was doing at its last commit, or when it ended."""

    state: str = "running"  # or stopped, failed or finished
    reason: str = ""
    time: float = 0.0
    max_epochs: int | None = None
    epochs: int | None = None
    global_step: int | None = None
    best: Best | None = None
    pictures: list[str] | None = None  # None: every picture in images/ counts as the run's

    def at(self, state: CheckpointState) -> Self:
        """Return the status with the position and the best score of a checkpoint."""
        return self.replace(epochs=state.cursor.epochs, global_step=state.step, best=state.best)
