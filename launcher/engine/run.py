"""The object that holds a run while it trains."""

import contextlib
import copy
import dataclasses
import statistics

from launcher.assembly.data_loader import DataLoader
from launcher.assembly.request import Request
from launcher.checkpoint.records import DataFingerprint, Decisions, Row, Snapshot, TrainState
from launcher.checkpoint.store import LaunchRecord, RunStore
from launcher.config.trainer import TrainerSettings
from launcher.dataflows.datasets.sources.decoded_cache import CachedSource
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.distributed.hosts import BatchLayout, Hosts
from launcher.engine.plan import Plan, ResolvedPhase
from launcher.engine.trainers.placements import TrainerChoice
from launcher.inference.evaluator import Evaluator
from launcher.models.base.context import Pretrained
from launcher.models.base.dataset_experiment import DatasetExperiment
from launcher.models.base.experiment import Experiment


@dataclasses.dataclass
class Run:
    """One start of a run.

    Attributes:
        name: The experiment's name, as the run records it.
        request: The flags of this start.
        store: Where the run is kept.
        hosts: The processes that train together.
        model: The model, whose config is final.
        train: The training data.
        val: The validation data, if there is any and the run is not fake.
        plan: The phases, with their lengths and schedules.
        trainer: The choice of trainer.
        start_from: The weights of --load, unless the run has a checkpoint of its own.
        is_new_fork: Whether this is the first start of a fork.
        launch: What the store records about this start.
        latest: The snapshot that the next phase starts from. It is empty for a new run.
        train_state: The position in the current phase, which advances with each step.
        decisions: What the run has decided in order to recover.
    """

    name: str
    request: Request
    store: RunStore
    hosts: Hosts
    model: Experiment
    train: DataLoader
    val: Evaluator | None
    plan: Plan
    trainer: TrainerChoice
    start_from: Pretrained | None
    is_new_fork: bool
    launch: LaunchRecord = dataclasses.field(init=False)
    latest: Snapshot = dataclasses.field(init=False)
    train_state: TrainState = dataclasses.field(init=False)
    decisions: Decisions = dataclasses.field(init=False)

    @property
    def settings(self) -> TrainerSettings:
        """The config's `trainer` section."""
        return self.model.config.trainer

    @property
    def rows(self) -> list[Row]:
        """The rows of stats.json so far."""
        return self.launch.history.rows

    def continue_from(self, snapshot: Snapshot) -> None:
        """Take the position and the decisions of a checkpoint, or of the phase that has ended."""
        self.latest, self.decisions = snapshot, copy.deepcopy(snapshot.state.decisions)
        self.train_state = dataclasses.replace(snapshot.state.cursor)
        if self.val:
            self.val.decisions = self.decisions

    def next_phase(self) -> ResolvedPhase | None:
        """Return the phase to train next, or None if the run is finished."""
        return self.plan.next_phase(self.latest.state.cursor)

    def layout(self, phase: ResolvedPhase) -> BatchLayout:
        """Return how a phase's total batch is divided among micro-steps, hosts and towers."""
        hosts, towers = self.hosts, len(self.model.devices.names)
        steps = self.settings.accumulation_steps
        if steps == "auto":
            is_decided = self.decisions.accumulation_phase == phase.index
            share = phase.batch_size // (hosts.count * towers)
            least = self.decisions.accumulation_steps if is_decided else 1
            steps = next((count for count in range(least, share) if share % count == 0), share)
        return BatchLayout(phase.batch_size, steps, hosts.count, hosts.rank, towers)

    def start_loading(self, held: contextlib.ExitStack) -> None:
        """Fill dataset.cache, and fork the loader's workers, which end with `held`."""
        if self.request.fake:
            return
        if (cache := decoded_cache(self.model)) is not None:
            self.hosts.at_own_pace(cache.fill)
        with self.hosts.propagate_errors():
            most_rows = max(phase.batch_size for phase in self.plan.phases) // self.hosts.count
            held.enter_context(self.train.worker_processes(most_rows))

    @property
    def data(self) -> DatasetSplits | None:
        """The splits that the launcher has opened for the model, if it has."""
        return self.model.data if isinstance(self.model, DatasetExperiment) else None

    def data_fingerprint(self) -> DataFingerprint:
        return DataFingerprint(
            train="fake" if self.request.fake else self.train.fingerprint(),
            train_examples=self.train.size,
            val=self.val.fingerprint() if self.val else None,
            val_examples=self.val.size if self.val else None,
            record=self.data.record.digest if self.data and self.data.record else None,
        )

    def seconds_left(self, state: TrainState, images_per_second: float) -> float:
        """Estimate the time from `state` to the end, with evaluations as long as the latest."""
        latest = self.rows[-self.settings.eval_every_epochs :]
        an_epoch = statistics.fmean([row.get("evaluation_seconds", 0) for row in latest] or [0])
        evaluating = an_epoch * (self.plan.max_epochs - state.epochs)
        return self.plan.examples_left(state) / images_per_second + evaluating


def decoded_cache(model: Experiment) -> CachedSource | None:
    split = model.data.train if isinstance(model, DatasetExperiment) else None
    source = None if split is None else split.image_source
    return source if isinstance(source, CachedSource) else None
