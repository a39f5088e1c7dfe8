"""A run in words: the header that every start prints, and the plan that --dry-run adds."""

import collections

import tensorflow as tf

from launcher.assembly.data_loader import DataLoader
from launcher.engine.job import Job
from launcher.engine.plan import ResolvedPhase
from launcher.engine.run import Run
from launcher.models import registry
from launcher.models.base.capabilities import ScoreNotes
from launcher.models.base.dataset_experiment import DatasetExperiment

_CLASSES_SHOWN = 20


def header(run: Run) -> list[str]:
    """Describe the model in the default graph, its data, its trainer and where it starts."""
    job, state = run.job, run.train_state
    phase = job.plan.phases[state.phase]
    parameters = sum(_parameters().values())
    validation = _count(job.val) if job.val else "no"
    sizes = f"{_count(job.train)} training and {validation} validation examples"
    data = job.model.data if isinstance(job.model, DatasetExperiment) else None
    if data and "test" in data.by_name:
        sizes += f"; {len(data.by_name['test']):,} test examples, kept apart"
    steps = f"batch {phase.batch_size}, {phase.steps_per_epoch:,} steps an epoch"
    lines = [
        f"{registry.short_name(job.name)}: {parameters:,} parameters, in {run.location}",
        "data: constant input (--fake)" if job.fake else f"data: {job.model.data_layout}; {sizes}",
        *_classes(job),
        f"trainer: {run.trainer.name} ({run.trainer.reason}); {steps}",
    ]
    if isinstance(job.model, ScoreNotes):
        lines += [f"{name}: {text}" for name, text in job.model.score_notes().items()]
    if run.is_new_fork:
        parent = run.start.manifest["fork"]["lineage"][-1]["run"]
        lines.append(f"forking {parent} at step {state.global_step:,}, in epoch {state.epochs + 1}")
    elif state.global_step:
        lines.append(f"resuming at step {state.global_step:,}, in epoch {state.epochs + 1}")
    elif job.start_from:
        lines.append(f"starting from {job.start_from.name}")
    return lines


def size_and_plan(job: Job, selects_best: bool) -> list[str]:
    """List the parameters of the model in the default graph, and each phase of the run."""
    keeps = f"keeps the {job.model.best_mode} of {job.model.best_metric}"
    if not selects_best:
        keeps = "has no best checkpoint"
    return [
        "parameters:",
        *(f"  {scope:<24}{count:>14,}" for scope, count in _parameters().items()),
        "",
        "plan:",
        *(_describe_phase(phase, job.settings.optimizer) for phase in job.plan.phases),
        f"  ends after epoch {job.plan.max_epochs}; {keeps}",
    ]


def _classes(job: Job) -> list[str]:
    names, task = job.model.class_names, job.model.config.dataset.task
    if job.fake or not names:
        return []
    shown = [
        *names[:_CLASSES_SHOWN],
        *(["...", names[-1]] if names[_CLASSES_SHOWN + 1 :] else names[_CLASSES_SHOWN:]),
    ]
    title = {"regression": "regression targets", "multi-label": "classes, several an image"}
    return [f"{title.get(task, 'classes')} ({len(names):,}): {', '.join(map(str, shown))}"]


def _describe_phase(phase: ResolvedPhase, optimizer: str) -> str:
    line = f"  {phase.epochs} epochs of {phase.steps_per_epoch:,} steps at batch {phase.batch_size}"
    if phase.sets_learning_rate:
        steps = phase.epochs * phase.steps_per_epoch
        first, middle, last = (
            phase.value("learning_rate", at) for at in (0, steps // 2, steps - 1)
        )
        schedule = phase.hyperparameters["learning_rate"].schedule.type
        line += (
            f"; {optimizer}, {schedule} rate: {first:.3g}, halfway {middle:.3g}, last {last:.3g}"
        )
    if phase.freeze:
        line += f"; frozen: {', '.join(phase.freeze)}"
    return line


def _parameters() -> dict[str, int]:
    """Count the trainable values in each outermost scope, without the towers' copies."""
    counts: dict[str, int] = collections.Counter()
    for variable in tf.compat.v1.trainable_variables():
        if not variable.op.name.startswith("tower"):
            counts[variable.op.name.split("/")[0]] += variable.shape.num_elements()
    return counts


def _count(data: DataLoader) -> str:
    if data.size is None:
        return "an unknown number of"
    return f"{data.size:,}" if data.size_is_exact else f"up to {data.size:,}"
