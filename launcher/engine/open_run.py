"""From a request to a `Run`: restore, resolve the config, open the data and check it all."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from tensorpack import ModelDesc

from launcher.assembly import loading
from launcher.assembly.data_loader import DataLoader, training_loader
from launcher.assembly.loading import configure_over
from launcher.assembly.request import Request
from launcher.assembly.weights import assemble
from launcher.callbacks.trackers.base import check_tracker
from launcher.checkpoint import migrations
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.fork import copy_parent, run_folder_of
from launcher.checkpoint.history import RunHistory
from launcher.checkpoint.names import examples_file
from launcher.checkpoint.records import Manifest, ResumeState, Snapshot
from launcher.checkpoint.store import LaunchRecord, RunStore
from launcher.config.schema import Config
from launcher.config.trees import Tree, merge
from launcher.core.console import log
from launcher.core.environment import place_of
from launcher.core.errors import Failure, InputError
from launcher.core.files import temporary_folder
from launcher.dataflows.datasets.load import RunData
from launcher.dataflows.datasets.record import DataRecord
from launcher.dataflows.datasets.splits import Purpose
from launcher.distributed.cluster import join_cluster
from launcher.distributed.devices import Devices, choose_devices
from launcher.distributed.hosts import Hosts, membership
from launcher.engine import changes, resume
from launcher.engine.graph.custom_optimizer import refuse_idle_keys
from launcher.engine.plan import make_plan
from launcher.engine.run import Run, decoded_cache
from launcher.engine.trainers.placements import choose_trainer
from launcher.inference.evaluator import validation_evaluator
from launcher.models import registry
from launcher.models.base.context import Context, DatasetInfo, Pretrained
from launcher.models.base.dataset_experiment import with_defaults
from launcher.models.base.experiment import Experiment, has_custom_optimizer, watches_test


def open_run(name: str, request: Request, store: RunStore, held: contextlib.ExitStack) -> Run:
    """Return the checked run, with nothing of this start written yet.

    The cluster, and a fork's copy of its parent, last as long as `held`.
    """
    experiment = registry.find(name)
    parent = fork_parent(name, request, store, held)
    # The hosts must meet before the chief can share a checkpoint, so their keys are read first.
    layers = [inherited_config(experiment, request, store, parent), *request.layers]
    machine = loading.configure(experiment, layers).trainer
    devices = choose_devices(machine, request.gpu_ids())
    timeout = machine.cluster_timeout_seconds
    hosts = held.enter_context(join_cluster(devices, timeout, alone=request.dry_run))

    with hosts.propagate_errors():
        previous = parent or (
            ResumeState() if request.force else store.restore(not request.dry_run)
        )
        changes.check_experiment(name, previous, store.location)
    previous = resume.shared(previous, hosts)
    has_bfloat16 = all(hosts.gather_json(devices.has_bfloat16()))

    with hosts.propagate_errors():
        start_from = None
        if request.load and not previous.arrays:
            start_from = loading.convert_weights(name, experiment, request.load)
        implied = _implied_keys(experiment, previous, start_from)
        config = _resolve_config(experiment, implied, previous, request)
        config, previous = _with_upgraded_rates(experiment, config, previous)
        if not experiment.needs_float32(config):
            precision = _auto_precision(config, previous, has_bfloat16)
            devices = dataclasses.replace(devices, auto_precision=precision)
        run_data = _run_data(previous, request)

        def with_recipe(info: DatasetInfo) -> Config:
            nonlocal implied
            implied = merge(
                implied, loading.recipe_for(experiment, config, info, start_from, request)
            )
            return _resolve_config(experiment, implied, previous, request)

        model, swapped = _build_model(
            experiment,
            config,
            previous,
            devices,
            run_data,
            None if previous.manifest else with_recipe,
        )
        if (train := training_loader(model)) is None:
            raise InputError(
                f"{experiment.__name__}.dataflow(training=True) returns nothing to train on."
            )
        val = None if request.fake else validation_evaluator(model)
        _check_recipe(model, train, hosts, can_validate=request.fake or val is not None)
        plan = make_plan(model, train.size, hosts.count * len(devices.names))
    trainer = choose_trainer(model.config.trainer, devices, hosts.count)
    run = Run(
        name,
        request,
        store,
        hosts,
        model,
        train,
        val,
        plan,
        trainer,
        start_from,
        previous.is_new_fork,
    )

    manifest = changes.new_manifest(run, previous, implied, changes.check(run, previous, swapped))
    stored = model.config.model_dump(mode="json")
    state = resume.surviving_state(previous.state, manifest, stored)
    run.launch = LaunchRecord(
        manifest,
        stored,
        plan.max_epochs,
        state,
        RunHistory(state),
        request.force,
        previous.inherited,
        _new_record(run, run_data),
    )
    run.continue_from(Snapshot(previous.arrays, state))
    return run


def _auto_precision(config: Config, previous: ResumeState, has_bfloat16: bool) -> str:
    """Return what trainer.precision auto stands for: its first choice, if all hosts can do that."""
    best = "bfloat16" if has_bfloat16 else "float32"
    starts = [start.stored() for start in previous.manifest.starts] if previous.manifest else []
    chosen = next((start["precision"] for start in starts if "precision" in start), best)
    if chosen == "float32":
        return chosen
    if best != chosen and config.trainer.precision == "auto":
        log.warning("This run trains in bfloat16, which this machine lacks. It goes on in float32.")
    return best


def _run_data(previous: ResumeState, request: Request) -> RunData:
    digest = previous.manifest and previous.manifest.data.record
    record = DataRecord.read(previous.examples, digest) if digest else None
    return RunData(record, bool(previous.manifest), request.allow_changes, request.fake)


def _new_record(run: Run, before: RunData) -> dict[str, bytes]:
    """Return the file of the run's list of examples, unless the run has it already."""
    record = run.data and run.data.record
    if not record or (before.record and before.record.digest == record.digest):
        return {}
    return {examples_file(record.digest): record.to_bytes()} if run.hosts.is_chief else {}


def _implied_keys(
    experiment: type[Experiment], previous: ResumeState, start_from: Pretrained | None
) -> Tree:
    """Return the config keys that --load implies, or those that the run's first start stored."""
    if previous.manifest:
        return previous.manifest.implied
    return loading.network_config_of(start_from, experiment) if start_from else {}


def _resolve_config(
    experiment: type[Experiment], implied: Tree, previous: ResumeState, request: Request
) -> Config:
    """Return the run's config. Each of these layers overrides those before it.

    1. The experiment's defaults.
    2. The keys that --load implies, and the recipe for the data.
    3. For a resumed run, the defaults that its first start derived from the data.
    4. For a fork, its parent's config.
    5. --config, then each --set, then the other flags.

    `build_model` then fills the keys that are still null from the data. A resumed run keeps the
    scale and the task that it found there.
    """
    layers = []
    if manifest := previous.manifest:
        layers.append(loading.derived_values(experiment, previous.config))
        layers.append(manifest.fork.config if manifest.fork else {})
    config = loading.configure_over(experiment, implied, [*layers, *request.layers])
    return with_defaults(config, "dataset", **_kept_reading(previous.config))


def _kept_reading(stored: Tree) -> Tree:
    dataset = stored.get("dataset", {})
    ends, is_multi_label = dataset.get("pixel_range"), dataset.get("task") == "multi-label"
    kept = {"bit_depth": dataset.get("bit_depth"), "pixel_range": ends and tuple(ends)}
    kept["task"] = "multi-label" if is_multi_label else None
    return {key: value for key, value in kept.items() if value}


def _with_upgraded_rates(
    experiment: type[Experiment], config: Config, previous: ResumeState
) -> tuple[Config, ResumeState]:
    """Apply the one migration that needs the model's class to each config of the run."""
    if not (previous.manifest and has_custom_optimizer(experiment)):
        return config, previous
    if experiment.get_optimizer is not ModelDesc.get_optimizer:
        migrations.warn_of_get_optimizer(previous.manifest)
    default = experiment.Settings.model_fields["learning_rate"].default
    upgrade = functools.partial(migrations.upgrade_custom_rates, previous.manifest, default=default)
    if (upgraded := upgrade(given := config.model_dump(mode="json"))) != given:
        config = loading.configure(experiment, [upgraded])
    made_under = previous.state.made_under
    state = previous.state.replace(made_under=made_under.replace(config=upgrade(made_under.config)))
    return config, dataclasses.replace(previous, config=upgrade(previous.config), state=state)


def _build_model(
    experiment: type[Experiment],
    config: Config,
    previous: ResumeState,
    devices: Devices,
    run_data: RunData,
    with_recipe: Callable[[DatasetInfo], Config] | None,
) -> tuple[Experiment, list[str]]:
    """Return the model with its data, and the keys that now name another teacher or tokenizer."""
    saved = assemble("this run", previous.arrays, previous.state.made_under)
    swapped = loading.swapped_dependencies(experiment, config, saved.upstream, saved.config)
    kept = {role: pretrained for role, pretrained in saved.upstream.items() if role not in swapped}
    upstream = loading.freeze(loading.load_dependencies(experiment, config, kept), devices)
    call_base_init = not previous.manifest or previous.manifest.call_base_init
    context = Context(
        devices,
        upstream,
        class_order=saved.class_names,
        call_base_init=call_base_init,
        run_data=run_data,
    )
    path = config.dataset.path
    fake_data = run_data.is_fake and path is not None and not path.exists()
    model = loading.build_model(experiment, config, context, Purpose.TRAIN, fake_data, with_recipe)
    return model, list(swapped.values())


def _check_recipe(model: Experiment, train: DataLoader, hosts: Hosts, can_validate: bool) -> None:
    settings = model.config.trainer
    for name in settings.trackers if hosts.is_chief else ():
        check_tracker(name)
    if settings.accumulation_steps == "auto" and hosts.count > 1:
        raise InputError(
            "trainer.accumulation_steps auto needs one host, because the others would wait for the "
            "one that ran out of memory. Give a number."
        )
    if model.config.dataset.cache and decoded_cache(model) is None:
        log.warning("dataset.cache has no effect: the launcher decodes no files in this training.")
    if settings.worker_processes and not train.is_seekable:
        raise InputError("trainer.worker_processes needs a dataflow of launcher.Examples.")
    if has_custom_optimizer(type(model)):
        refuse_idle_keys(settings, "a model with its own optimizer()")
    if settings.early_stopping.patience and not can_validate:
        raise InputError(
            "trainer.early_stopping needs validation data. Set dataset.train_val_split above 0."
        )
    if settings.early_stopping.patience and watches_test(model):
        if not model._launch_context.run_data.is_started:
            raise InputError(
                "trainer.early_stopping would stop the run by its test split. Set its patience to "
                "null, or set dataset.watch_test=false to hold out validation data."
            )
        log.warning("trainer.early_stopping has no effect, as test scores stop no run.")
    if settings.precise_batch_norm_steps and not train.is_seekable:
        raise InputError("trainer.precise_batch_norm_steps needs a dataflow of launcher.Examples.")
    if train.plain and train.plain.unordered:
        log.warning(
            "No seed decides what the training DataFlow's %s gives, so a resumed or repeated run "
            "is not bit-identical. MultiProcessMapData and launcher.Examples load in parallel and "
            "are exact.",
            train.plain.unordered,
        )


def fork_parent(
    name: str, request: Request, store: RunStore, held: contextlib.ExitStack
) -> ResumeState | None:
    """Return what a new fork resumes from. None for any other start, and on hosts but the chief.

    The copied files last as long as `held`. Raises `InputError` if --fork cannot be the parent.
    """
    if not (source := request.fork) or membership().rank:
        return None
    if not request.force and (manifest := store.manifest()):
        if not (manifest.fork and _names(source) & set(manifest.fork.lineage[-1].given_as)):
            raise InputError(
                f"The run in {store.location} was not forked from {source}. Choose another --dir, "
                "or replace it with --force."
            )
        return None
    scratch = held.enter_context(temporary_folder("launcher-fork-"))
    parent = copy_parent(place_of(source, "--fork"), sorted(_names(source)), scratch)
    manifest = parent.manifest
    assert manifest and manifest.fork
    if manifest.fork.lineage[-1].run in _names(store.location):
        raise InputError(f"--fork {source}: is in the fork's own folder. Give another --dir.")
    if registry.short_name(manifest.experiment) != registry.short_name(name):
        raise InputError(
            f"--fork {source}: is a run of {manifest.experiment}. Name that experiment, or take "
            "only its weights with --load."
        )
    config = _resolved(registry.find(name), parent.config)
    manifest = manifest.replace(fork=manifest.fork.replace(config=config))
    return dataclasses.replace(parent, manifest=manifest, config=config)


def inherited_config(
    experiment: type[Experiment], request: Request, store: RunStore, parent: ResumeState | None
) -> Tree:
    """Return the parent's config of a fork, as far as this host can see it, or else {}."""
    if membership().rank:
        return visible_config(experiment, request.fork, store.location)
    if parent:
        return parent.config
    return {} if request.force else _config_of_origin(store.manifest())


def visible_config(experiment: type[Experiment], source: str | Path | None, location: str) -> Tree:
    """Return the config that a fork in `location` inherits, or {} if this machine cannot see it."""
    readers = {
        location: lambda run: _config_of_origin(RunFolder(run.path).manifest()),
        source: lambda opened: run_folder_of(opened.path).config(),
    }
    for given, read in readers.items() if source else ():
        with contextlib.suppress(Failure):
            if config := reading.read(place_of(str(given), "--fork"), read):
                return _resolved(experiment, config)
    return {}


def _config_of_origin(manifest: Manifest | None) -> Tree:
    return manifest.fork.config if manifest and manifest.fork else {}


def _resolved(experiment: type[Experiment], stored: Tree) -> Tree:
    return configure_over(experiment, stored, []).model_dump(mode="json")


def _names(given: str | Path) -> set[str]:
    """Return a place as it was written, and as it reads from any working folder."""
    place = place_of(given, "--fork")
    return {str(place), str(place.resolve() if isinstance(place, Path) else place)}
