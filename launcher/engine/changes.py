"""Comparing this start with the other hosts' and with earlier starts, and recording it."""

import collections
import importlib.metadata
import os
import platform
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import launcher
from launcher.assembly.loading import configure_over, edited_upstream
from launcher.checkpoint.folder import CONFIG
from launcher.checkpoint.names import examples_file
from launcher.checkpoint.records import FORMAT, Change, Criterion, Manifest, ResumeState, Start
from launcher.config.resolve import (
    differences,
    keys_of_the_machine,
    result_affecting_values,
    training_only_keys,
)
from launcher.config.trees import Tree
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.core.git import git_state
from launcher.distributed import nvidia
from launcher.engine.plan import last_phase_epochs
from launcher.engine.run import Run
from launcher.models import registry
from launcher.models.base.source import edits, file_fingerprints, source_fingerprint

_LIBRARIES = ("tensorflow", "tensorpack", "numpy", "pillow", "opencv-python-headless")


def check_experiment(name: str, previous: ResumeState, location: str) -> None:
    """Refuse to resume a run of another experiment."""
    before = previous.manifest.experiment if previous.manifest else name
    if registry.short_name(before) != registry.short_name(name):
        raise InputError(
            f"{location}: is a run of {before}. Choose another --dir, or start over with --force."
        )


def check(run: Run, previous: ResumeState, swapped: list[str]) -> list[Change]:
    """Return the changes since the last start, or since a fork's parent, that alter the result.

    `swapped` are the config keys that now name another teacher or tokenizer. Raises `InputError`
    for a difference that is not allowed.
    """
    allowed, location = run.request.allow_changes, run.store.location
    _check_hosts_agree(run)
    _check_gpus_are_not_shared(run)
    if (edited := edited_upstream(run.model.upstream)) and not allowed:
        raise InputError(
            f"The code of {', '.join(edited)} has changed since it trained a model that this run "
            "builds on. Undo the edit, or accept it with --allow-changes."
        )
    if plain := run.train.plain:
        plain.must_repeat = run.settings.deterministic and not (allowed or run.is_new_fork)
    if not previous.manifest:
        return []
    made_under = previous.state.made_under
    if run.is_new_fork and made_under.class_names != list(run.model.class_names):
        raise InputError(
            "--fork: the data has other classes than the parent's weights were trained for. Start "
            "from them with --load, which makes a new head."
        )
    changes = _changes(run, previous.manifest, previous.config, swapped)
    lines = listing([str(change) for change in changes])
    if allowed and _may_validate_on_trained(run, previous):
        raise InputError(
            f"{location}: has no list of its examples, and other ones would now be held out, which "
            f"it may have trained on:{lines}\nResume it once on the data as it was, or start a new "
            "run."
        )
    if changes and run.is_new_fork:
        log.info("The fork differs from its parent:%s", lines)
    elif changes and allowed:
        log.warning("Resuming with these changes:%s", lines)
    elif changes:
        has_other_data = any("data" in change.subject for change in changes)
        notice = f"{made_under.data_notice} " if has_other_data and made_under.data_notice else ""
        raise InputError(
            f"{location} was started differently, and resuming would alter its result:{lines}\n"
            f"{notice}Resume as it was with --config {location}/{CONFIG}, accept the changes with "
            "--allow-changes, start over with --force, or choose another --dir."
        )
    _warn_of_inexactness(run, previous.manifest.starts[-1], previous.config)
    return changes


def new_manifest(run: Run, previous: ResumeState, implied: Tree, changes: list[Change]) -> Manifest:
    """Return the manifest as it will be once this start has begun."""
    model, before = run.model, previous.manifest
    gpus = {"gpu_uuids": [gpu.uuid for gpu in model.devices.hardware]} if model.devices.gpus else {}
    source_files = file_fingerprints(type(model))
    model_file = source_files and getattr(sys.modules.get(type(model).__module__), "__file__", None)
    start = Start(
        time=time.time(),
        global_step=previous.state.step,
        command=sys.argv,
        changes=[str(change) for change in changes],
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        git=git_state(Path(model_file).parent if model_file else Path()),
        **gpus,
        **rounding_conditions(run),
    )
    upstream = {role: frozen.pretrained for role, frozen in model.upstream.items()}
    manifest = Manifest(
        launcher_format=FORMAT,
        run_id=previous.run_id or uuid.uuid4().hex,
        experiment=run.name,
        source=source_fingerprint(type(model), before.source if before else None),
        source_files=source_files,
        data=run.data_fingerprint(),
        class_names=list(model.class_names),
        best=Criterion(metric=model.best_metric, mode=model.best_mode),
        implied=implied,
        upstream={role: pretrained.record() for role, pretrained in upstream.items()},
        dependencies={role: upstream[role].fingerprint() for role in model.dependencies()},
        free=keys_of_the_machine(model.config),
        training_only=training_only_keys(model.config),
        starts=[*(before.starts if before else ()), start],
    )
    # The other keys, such as `fork`, hold for the whole run.
    return Manifest.model_validate(before.stored() | manifest.stored()) if before else manifest


def rounding_conditions(run: Run) -> dict[str, Any]:
    """Return library versions, the hardware and the batch's layout, which decide the rounding."""
    versions = {"launcher": launcher.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        installed = importlib.metadata.distributions(name=name)
        versions[name] = next((found.version for found in installed), "unknown")
    devices = run.model.devices
    kind = "GPU" if devices.gpus else "CPU"
    layout = f"{run.trainer.name}, {run.hosts.count} x {len(devices.names)} {kind}"
    if run.settings.accumulation_steps != 1:
        layout += f", {run.settings.accumulation_steps} rounds"
    conditions = {"versions": versions, "threads": devices.threads, "trainer": layout}
    if run.settings.precision == "auto":
        conditions["precision"] = devices.auto_precision
    if devices.gpus:
        versions |= nvidia.library_versions()
        versions["driver"] = next((gpu.driver for gpu in devices.hardware), "") or "unknown"
        conditions |= {"gpus": [gpu.name for gpu in devices.hardware], "tf32": run.settings.tf32}
        conditions["nccl_algo"] = os.environ.get("NCCL_ALGO")
    else:
        conditions["fast_cpu_kernels"] = run.settings.fast_cpu_kernels
    return conditions


def _may_validate_on_trained(run: Run, previous: ResumeState) -> bool:
    """Return whether a run that lacks a list of its examples would divide its data anew."""
    record = run.data and run.data.record
    had_record = run.model._launch_context.run_data.record is not None
    if had_record or not (record and record.holds_out and previous.manifest):
        return False
    dataset, before = run.model.config.dataset, previous.config["dataset"]
    then, now = previous.manifest.data, run.data_fingerprint()
    unlimited = ((then.train, now.train, "limit_train"), (then.val, now.val, "limit_val"))
    differs = [
        old != new for old, new, key in unlimited if before.get(key) == getattr(dataset, key)
    ]
    return (
        then.train != "fake"
        and before.get("path") == str(dataset.path)
        and bool(differs)
        and all(differs)
    )


def _check_hosts_agree(run: Run) -> None:
    """Refuse hosts whose config or data differ. They would train nonsense, or wait for ever."""
    if run.hosts.count == 1:
        return
    own = {
        **result_affecting_values(run.model.config),
        **{f"data {name}": value for name, value in run.data_fingerprint().stored().items()},
        "experiment": registry.short_name(run.name),
        "trainer.max_epochs": run.plan.max_epochs,
        "the model's code": source_fingerprint(type(run.model)),
        **{f"the code of {key}": code for key, code in file_fingerprints(type(run.model)).items()},
        "trainer": rounding_conditions(run)["trainer"],
        "--load": run.start_from and run.start_from.fingerprint(),
        **{role: frozen.pretrained.fingerprint() for role, frozen in run.model.upstream.items()},
    }
    chief, *others = run.hosts.gather_json(own)
    found = [
        f"{name}: {chief.get(name)} on host 0, but {other.get(name)} on host {rank}"
        for rank, other in enumerate(others, 1)
        for name in chief | other
        if chief.get(name) != other.get(name)
    ]
    if found:
        raise InputError(
            f"The hosts differ. Start the same command, on the same data, on each:{listing(found)}"
        )


def _check_gpus_are_not_shared(run: Run) -> None:
    """Refuse hosts on one machine that have taken the same GPU, which NCCL cannot work with."""
    devices = run.model.devices
    if run.hosts.count == 1 or not devices.gpus:
        return
    # The instances of a GPU that MIG has divided all give its UUID.
    is_mig = any(entry.startswith("MIG") for entry in nvidia.visible_devices() or ())
    own = [] if is_mig else [gpu.uuid for gpu in devices.hardware if gpu.uuid]
    users = collections.Counter(uuid for uuids in run.hosts.gather_json(own) for uuid in uuids)
    shared = [uuid for uuid, count in users.items() if count > 1]
    if shared:
        raise InputError(
            "Several hosts have taken the same GPU. Start one on each machine, or give each its "
            f"own with --gpus:{listing(shared)}"
        )


def _changes(run: Run, manifest: Manifest, config: Tree, swapped: list[str]) -> list[Change]:
    model, before, now = run.model, manifest.data, run.data_fingerprint()
    keys = differences(configure_over(type(model), config, []), model.config)
    changes = [Change(*key) for key in keys]
    described = "{} examples with fingerprint {}".format
    named = run.data.changes if run.data else ()
    changes += [Change(f"the data has {line}", is_sentence=True) for line in named]
    if before.record not in (None, now.record) and not (changes or run.request.fake):
        changes.append(
            Change(f"the data (its list, {examples_file(str(before.record))}, is damaged)")
        )
    if before.train != now.train and not named:
        was = described(before.train_examples, before.train)
        changes.append(Change("train data", was, described(now.train_examples, now.train)))
    if before.val != now.val and not named:
        was = described(before.val_examples, before.val)
        changes.append(Change("val data", was, described(now.val_examples, now.val)))
    for role in set(manifest.upstream) ^ set(model.upstream):
        presence = ("absent", "present") if role in model.upstream else ("present", "absent")
        changes.append(Change(f"the {role}", *presence))
    changes += [Change(f"the model that {key} names") for key in swapped]
    edited = edits(type(model), manifest.source, manifest.source_files)
    return changes + [Change(f"the code of {name}") for name in edited]


def _warn_of_inexactness(run: Run, last_start: Start, last_config: Tree) -> None:
    last, now = last_start.stored(), rounding_conditions(run)
    if changed := [name for name in now if last.get(name, now[name]) != now[name]]:
        log.info(
            "The %s changed since the last start. The run sees the same examples, but rounds "
            "differently, so it is not bit-identical to an undisturbed one.",
            " and ".join(changed),
        )
    last_phase = run.plan.phases[-1]
    schedules = {found.schedule.type for found in last_phase.hyperparameters.values()}
    epochs_before = last_phase_epochs(run.settings.phases, last_config["trainer"]["max_epochs"])
    if schedules & {"cosine", "polynomial"} and epochs_before != last_phase.epochs:
        log.warning(
            "trainer.max_epochs has changed, so from here on the schedule is that of the new "
            "length."
        )
