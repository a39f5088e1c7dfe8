"""A run in words: the header that every start prints, and the plan that --dry-run adds."""

import collections

import tensorflow as tf

from launcher.assembly.data_loader import DataLoader
from launcher.engine.plan import ResolvedPhase
from launcher.engine.run import Run
from launcher.models import registry
from launcher.models.base.capabilities import ScoreNotes
from launcher.models.base.dataset_experiment import DatasetExperiment

_CLASSES_SHOWN = 20


def header(run: Run) -> list[str]:
    """Describe the model in the default graph, its data, its trainer and where it starts."""
    state = run.train_state
    phase = run.plan.phases[state.phase]
    parameters = sum(_parameters().values())
    validation = _count(run.val) if run.val else "no"
    sizes = f"{_count(run.train)} training and {validation} validation examples"
    data = run.model.data if isinstance(run.model, DatasetExperiment) else None
    if data and "test" in data.by_name:
        sizes += f"; {len(data.by_name['test']):,} test examples, kept apart"
    steps = f"batch {phase.batch_size}, {phase.steps_per_epoch:,} steps an epoch"
    lines = [
        f"{registry.short_name(run.name)}: {parameters:,} parameters, in {run.store.location}",
        "data: constant input (--fake)"
        if run.request.fake
        else f"data: {run.model.data_layout}; {sizes}",
        *_classes(run),
        f"trainer: {run.trainer.name} ({run.trainer.reason}); {steps}",
    ]
    if isinstance(run.model, ScoreNotes):
        lines += [f"{name}: {text}" for name, text in run.model.score_notes().items()]
    if run.is_new_fork and (origin := run.launch.manifest.fork):
        parent = origin.lineage[-1].run
        lines.append(f"forking {parent} at step {state.global_step:,}, in epoch {state.epochs + 1}")
    elif state.global_step:
        lines.append(f"resuming at step {state.global_step:,}, in epoch {state.epochs + 1}")
    elif run.start_from:
        lines.append(f"starting from {run.start_from.name}")
    return lines


def size_and_plan(run: Run, selects_best: bool) -> list[str]:
    """List the parameters of the model in the default graph, and each phase of the run."""
    keeps = f"keeps the {run.model.best_mode} of {run.model.best_metric}"
    if not selects_best:
        keeps = "has no best checkpoint"
    return [
        "parameters:",
        *(f"  {scope:<24}{count:>14,}" for scope, count in _parameters().items()),
        "",
        "plan:",
        *(_describe_phase(phase, run.settings.optimizer) for phase in run.plan.phases),
        f"  ends after epoch {run.plan.max_epochs}; {keeps}",
    ]


def _classes(run: Run) -> list[str]:
    names, task = run.model.class_names, run.model.config.dataset.task
    if run.request.fake or not names:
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
