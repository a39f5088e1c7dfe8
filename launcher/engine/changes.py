"""Comparing this start with the other hosts', and with the earlier starts of the run."""

import collections

from launcher.assembly.loading import configure_over, edited_upstream
from launcher.checkpoint.folder import CONFIG
from launcher.checkpoint.resume_state import ResumeState
from launcher.config.resolve import differences, result_affecting_values
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.distributed import nvidia
from launcher.engine.job import Job
from launcher.engine.manifest import rounding_conditions
from launcher.engine.plan import last_phase_epochs
from launcher.engine.trainers.choice import TrainerChoice
from launcher.models import registry
from launcher.models.base.source import edits, file_fingerprints, source_fingerprint


def check_experiment(name: str, previous: ResumeState, location: str) -> None:
    """Refuse to resume a run of another experiment."""
    before = previous.manifest.get("experiment", name)
    if registry.short_name(before) != registry.short_name(name):
        raise InputError(
            f"{location}: is a run of {before}. Choose another --dir, or start over with --force."
        )


def check_hosts_agree(job: Job, trainer: TrainerChoice) -> None:
    """Refuse hosts whose config or data differ. They would train nonsense, or wait for ever."""
    if job.hosts.count == 1:
        return
    own = {
        **result_affecting_values(job.model.config),
        **{f"data {name}": value for name, value in job.fingerprint().items()},
        "experiment": registry.short_name(job.name),
        "trainer.max_epochs": job.plan.max_epochs,
        "the model's code": source_fingerprint(type(job.model)),
        **{f"the code of {key}": code for key, code in file_fingerprints(type(job.model)).items()},
        "trainer": rounding_conditions(job, trainer)["trainer"],
        "--load": job.start_from and job.start_from.fingerprint(),
        **{role: frozen.pretrained.fingerprint() for role, frozen in job.model.upstream.items()},
    }
    chief, *others = job.hosts.gather_json(own)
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


def check_gpus_are_not_shared(job: Job) -> None:
    """Refuse hosts on one machine that have taken the same GPU, which NCCL cannot work with."""
    devices = job.model.devices
    if job.hosts.count == 1 or not devices.gpus:
        return
    # The instances of a GPU that MIG has divided all give its UUID.
    is_mig = any(entry.startswith("MIG") for entry in nvidia.visible_devices() or ())
    own = [] if is_mig else [gpu.uuid for gpu in devices.hardware if gpu.uuid]
    users = collections.Counter(uuid for uuids in job.hosts.gather_json(own) for uuid in uuids)
    shared = [uuid for uuid, count in users.items() if count > 1]
    if shared:
        raise InputError(
            "Several hosts have taken the same GPU. Start one on each machine, or give each its "
            f"own with --gpus:{listing(shared)}"
        )


def check_changes(
    job: Job, trainer: TrainerChoice, previous: ResumeState, location: str, allowed: bool
) -> list[str]:
    """Give a line for each change that alters the run's result. Refuse any unless `allowed`."""
    if not previous.arrays:
        return []
    changes = _changes(job, previous)
    if changes and not allowed:
        raise InputError(
            f"{location} was started differently, and resuming would alter its "
            f"result:{listing(changes)}\nResume as it was with --config {location}/{CONFIG}, "
            "accept the changes with --allow-changes, start over with --force, or choose another "
            "--dir."
        )
    if changes:
        log.warning("Resuming with these changes:%s", listing(changes))
    _warn_of_inexactness(job, trainer, previous)
    return changes


def check_upstream_code(job: Job, allowed: bool) -> None:
    """Refuse a teacher or a tokenizer whose code is not the code that trained it."""
    if (edited := edited_upstream(job.model.upstream)) and not allowed:
        raise InputError(
            f"The code of {', '.join(edited)} has changed since it trained a model that this run "
            "builds on. Undo the edit, or accept it with --allow-changes."
        )


def check_fork(job: Job, trainer: TrainerChoice, parent: ResumeState) -> list[str]:
    """Give a line for each way in which a new fork differs from its parent."""
    if tuple(parent.facts()["class_names"] or ()) != tuple(job.model.class_names):
        raise InputError(
            "--fork: the data has other classes than the parent's weights were trained for. Start "
            "from them with --load, which makes a new head."
        )
    if changes := _changes(job, parent):
        log.info("The fork differs from its parent:%s", listing(changes))
    _warn_of_inexactness(job, trainer, parent)
    return changes


def _changes(job: Job, previous: ResumeState) -> list[str]:
    model = job.model
    changes = differences(configure_over(type(model), previous.config, []), model.config)
    before, now = previous.manifest["data"], job.fingerprint()
    changes += [
        f"{split} data: was {before[f'{split}_examples']} examples with fingerprint "
        f"{before[split]}, is now {now[f'{split}_examples']} with {now[split]}"
        for split in ("train", "val")
        if before[split] != now[split]
    ]
    for role in set(previous.manifest["upstream"]) ^ set(model.upstream):
        changes.append(f"the {role} is {'new' if role in model.upstream else 'gone'}")
    changes += [f"{key}: names other weights than the run was built on" for key in job.swapped]
    edited = edits(
        type(model), previous.manifest.get("source"), previous.manifest.get("source_files")
    )
    return changes + [f"the code of {name} has changed since the last start" for name in edited]


def _warn_of_inexactness(job: Job, trainer: TrainerChoice, previous: ResumeState) -> None:
    last, now = previous.manifest["starts"][-1], rounding_conditions(job, trainer)
    if changed := [name for name in now if last.get(name, now[name]) != now[name]]:
        log.info(
            "The %s changed since the last start. The run sees the same examples, but rounds "
            "differently, so it is not bit-identical to an undisturbed one.",
            " and ".join(changed),
        )
    last_phase = job.plan.phases[-1]
    schedules = {found.schedule.type for found in last_phase.hyperparameters.values()}
    epochs_before = last_phase_epochs(job.settings.phases, previous.config["trainer"]["max_epochs"])
    if schedules & {"cosine", "polynomial"} and epochs_before != last_phase.epochs:
        log.warning(
            "trainer.max_epochs has changed, so from here on the schedule is that of the new "
            "length."
        )
