"""Everything that a run is made of, found and checked before anything is written."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorpack import ModelDesc

from launcher.assembly import loading
from launcher.assembly.data_loader import DataLoader, open_loader
from launcher.assembly.weights import assemble
from launcher.callbacks.trackers.base import check_tracker
from launcher.checkpoint.provenance import begun_by_0_1_0
from launcher.checkpoint.resume_state import ResumeState
from launcher.config.schema import Config
from launcher.config.trainer import TrainerSettings
from launcher.config.trees import Tree, merge
from launcher.core.console import log
from launcher.core.decisions import Decisions
from launcher.core.errors import InputError
from launcher.dataflows.datasets.files import run_folders
from launcher.dataflows.datasets.sources.decoded_cache import CachedSource
from launcher.dataflows.datasets.splits import Purpose
from launcher.distributed.devices import Devices
from launcher.distributed.hosts import Hosts
from launcher.distributed.layout import BatchLayout
from launcher.engine.graph.own_optimizer import refuse_idle_keys
from launcher.engine.plan import Plan, ResolvedPhase, make_plan
from launcher.models.base.context import Context
from launcher.models.base.dataset_experiment import DatasetExperiment, with_values
from launcher.models.base.experiment import Experiment, has_own_optimizer
from launcher.models.base.pretrained import Pretrained


@dataclasses.dataclass(frozen=True)
class Job:
    """The model, the data and the plan of a run.

    Attributes:
        name: The experiment's name, as the run records it.
        model: The model, whose config is final.
        train: The training data.
        val: The validation data, if there is any and the run is not fake.
        plan: The phases, with their lengths and schedules.
        hosts: The processes that train together.
        start_from: The weights of --load, unless the run has a checkpoint of its own.
        config_from_weights: The keys that those weights imply, or implied at the first start.
        fake: Whether the run trains on one constant batch.
        swapped: The config keys that now name another teacher or tokenizer.
        as_0_1_0: Whether that release began the run, so that its rules for the learning rate of a
            model's own optimiser still hold.
        decisions: What the run has decided so far in order to recover. They change as it trains.
    """

    name: str
    model: Experiment
    train: DataLoader
    val: DataLoader | None
    plan: Plan
    hosts: Hosts
    start_from: Pretrained | None
    config_from_weights: Tree
    fake: bool
    swapped: tuple[str, ...]
    as_0_1_0: bool
    decisions: Decisions

    @property
    def settings(self) -> TrainerSettings:
        """The config's `trainer` section."""
        return self.model.config.trainer

    def layout(self, phase: ResolvedPhase) -> BatchLayout:
        """Return how a phase's total batch is divided among steps, hosts and towers."""
        decisions, steps = self.decisions, self.settings.accumulation_steps
        if steps == "auto":
            is_decided = decisions.accumulation_phase == phase.index
            least = decisions.accumulation_steps if is_decided else 1
            choices = self.accumulation_choices(phase)
            steps = next((choice for choice in choices if choice >= least), choices[-1])
        towers = len(self.model.devices.names)
        return BatchLayout(phase.batch_size, steps, self.hosts.count, self.hosts.rank, towers)

    def accumulation_choices(self, phase: ResolvedPhase) -> list[int]:
        """Return the numbers of micro-steps that split a tower's share of the batch evenly."""
        share = phase.batch_size // (self.hosts.count * len(self.model.devices.names))
        return [steps for steps in range(1, share + 1) if share % steps == 0]

    def start_loading(self, held: contextlib.ExitStack) -> None:
        """Fill dataset.cache, and fork the loader's workers, which end with `held`."""
        if self.fake:
            return
        if (cache := _decoded_cache(self.model)) is not None:
            self.hosts.at_own_pace(cache.fill)
        with self.hosts.propagate_errors():
            most_rows = max(phase.batch_size for phase in self.plan.phases) // self.hosts.count
            held.enter_context(self.train.worker_processes(most_rows))

    def fingerprint(self) -> dict[str, Any]:
        """Return the digests and the sizes of both splits, as the manifest stores them."""
        return {
            "train": "fake" if self.fake else self.train.fingerprint(),
            "train_examples": self.train.size,
            "val": self.val and self.val.fingerprint(),
            "val_examples": self.val and self.val.size,
        }


def prepare(
    name: str,
    experiment: type[Experiment],
    config: Config,
    layers: Sequence[Tree],
    load: str | Path | None,
    previous: ResumeState,
    devices: Devices,
    hosts: Hosts,
    fake: bool,
) -> Job:
    """Read the weights and open the data of a run, construct its model, and plan its phases.

    Args:
        name: The experiment's name, as the run records it.
        experiment: Its class.
        config: The resolved `configure(experiment, layers)`.
        layers: The user's config trees. They are resolved again only if weights imply more keys.
        load: The value of --load. A run with a checkpoint of its own does not read it.
        previous: What earlier starts of this run left.
        devices: The devices of this host.
        hosts: The processes that train together.
        fake: Whether to train on one constant batch.

    Returns:
        The checked job. Nothing has been written to the run folder.
    """
    start_from, config_from_weights, saved_upstream, saved_config = None, {}, {}, {}
    if previous.arrays:
        config_from_weights = merge(
            loading.former_values(experiment, previous.config), previous.manifest["implied"]
        )
        saved = assemble("this run", previous.arrays, previous.facts() | {"experiment": name})
        saved_upstream, saved_config = saved.upstream, saved.config
    elif load:
        start_from = loading.convert_weights(name, experiment, load)
        config_from_weights = loading.network_config_of(start_from, experiment)
    derived = loading.derived_values(experiment, previous.config) if previous.arrays else {}
    if derived or any(config_from_weights.values()):
        config = loading.configure_over(experiment, config_from_weights, [derived, *layers])

    swapped = loading.swapped_dependencies(experiment, config, saved_upstream, saved_config)
    kept = {role: pretrained for role, pretrained in saved_upstream.items() if role not in swapped}
    upstream = loading.freeze(loading.load_dependencies(experiment, config, kept), devices)

    begun = begun_by_0_1_0(previous.manifest)
    if begun:  # that release recorded the default rate as if the user had given it
        config = with_values(config, "model", learning_rate=config.model.learning_rate)
        if experiment.get_optimizer is not ModelDesc.get_optimizer:
            log.warning("Release 0.1.0 began this run without get_optimizer(), which is now used.")
    fake_data = fake and config.dataset.path is not None and not config.dataset.path.exists()
    with run_folders.as_data_if_begun_before(begun):
        context = Context(devices, upstream, as_0_1_0=bool(begun))
        model = loading.build_model(experiment, config, context, Purpose.TRAIN, fake_data)

    train = open_loader(model, training=True)
    val = None if fake else open_loader(model, training=False)
    if train is None:
        raise InputError(
            f"{experiment.__name__}.dataflow(training=True) gives nothing to train on."
        )
    _check_recipe(model, train, hosts, can_validate=fake or val is not None)
    job = Job(
        name=name,
        model=model,
        train=train,
        val=val,
        plan=make_plan(model, train.size, hosts.count * len(devices.names), as_0_1_0=bool(begun)),
        hosts=hosts,
        start_from=start_from,
        config_from_weights=config_from_weights,
        fake=fake,
        swapped=tuple(swapped.values()),
        as_0_1_0=bool(begun),
        decisions=Decisions.of(previous.state),
    )
    if val:
        val.decisions = job.decisions
    return job


def _decoded_cache(model: Experiment) -> CachedSource | None:
    split = model.data.train if isinstance(model, DatasetExperiment) else None
    source = None if split is None else split.image_source
    return source if isinstance(source, CachedSource) else None


def _check_recipe(model: Experiment, train: DataLoader, hosts: Hosts, can_validate: bool) -> None:
    settings = model.config.trainer
    for name in settings.trackers if hosts.is_chief else ():
        check_tracker(name)
    if settings.accumulation_steps == "auto" and hosts.count > 1:
        raise InputError(
            "trainer.accumulation_steps auto needs one host, because the others would wait for the "
            "one that ran out of memory. Give a number."
        )
    if model.config.dataset.cache and _decoded_cache(model) is None:
        log.warning("dataset.cache has no effect: the launcher decodes no files in this training.")
    if settings.worker_processes and not train.is_seekable:
        raise InputError("trainer.worker_processes needs a dataflow of launcher.Examples.")
    if has_own_optimizer(type(model)):
        refuse_idle_keys(settings, "a model with its own optimizer()")
    if settings.early_stopping.patience and not can_validate:
        raise InputError(
            "trainer.early_stopping needs validation data. Set dataset.train_val_split above 0."
        )
    if settings.precise_batch_norm_steps and not train.is_seekable:
        raise InputError("trainer.precise_batch_norm_steps needs a dataflow of launcher.Examples.")
    if train.plain and train.plain.unordered:
        log.warning(
            "No seed decides what the training DataFlow's %s gives, so a resumed or repeated run "
            "is not bit-identical. MultiProcessMapData and launcher.Examples load in parallel and "
            "are exact.",
            train.plain.unordered,
        )
