"""The scores of a trained model, the table of --predictions and the picture of --sheet."""

from pathlib import Path, PurePosixPath
from typing import Any

from tensorpack import Inferencer

from launcher.assembly.request import Request
from launcher.callbacks.inference_runner import evaluate, out_of_memory_in_evaluation, pictures_of
from launcher.callbacks.metrics.base import Columns, Mean, Metric, exact
from launcher.callbacks.pictures import stacked
from launcher.core.arrays import Array, Weights
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.core.files import to_csv
from launcher.core.variables import matches
from launcher.dataflows.datasets.split_names import split_word
from launcher.dataflows.formats.images import encode_png
from launcher.distributed import determinism
from launcher.distributed.hosts import Hosts
from launcher.inference.evaluator import Evaluator
from launcher.inference.mistakes import draw_mistakes, why_not_drawn
from launcher.inference.trained import open_for_evaluation
from launcher.models.base.capabilities import Sampler
from launcher.models.base.dataset_experiment import DatasetExperiment
from launcher.models.base.experiment import Experiment

_DRAWN = 24  # examples


def evaluate_trained(
    target: str, request: Request, predictions: Path | None, sheet: Path | None, split: str | None
) -> dict[str, Any]:
    """Evaluate a trained model.

    Args:
        target: As for `open_trained`.
        request: As for `open_trained`. It may name other data.
        predictions: A table to write, with a row for each example.
        sheet: A PNG to write, of the worst examples and the metrics' pictures.
        split: The name of the split to evaluate on, or None for validation.

    Returns:
        `count`, the number of examples, and every metric by name. The best metric comes with
        NAME_low and NAME_high, and FID with the text `fid_features`.
    """
    trained, loader = open_for_evaluation(target, request, split)
    model, weights = trained.model, trained.pretrained.values
    log.info("weights: %s\ndata: %s", trained.pretrained.name, model.data_layout)
    notes = model.score_notes()
    table = model.predictions() if predictions else None
    guard = trained.outputs("--predictions")
    if predictions:
        header = to_csv([["file", *table.fetches]]) if isinstance(table, Columns) else b""
        guard.check(predictions, (".csv", ".tsv"), header.rstrip())
        guard.check_folder(predictions)
    if sheet:
        if reason := why_not_drawn(model, loader):
            raise InputError(f"--sheet: {type(model).__name__} cannot be drawn: {reason}.")
        trained.outputs("--sheet").check(sheet, (".png",))
        guard.check_folder(sheet)

    def outputs(*arguments: Any) -> Any:
        for number, batch in enumerate(loader.outputs(*arguments)):
            if number == 0 and request.load and model.config.trainer.strict_load:
                _refuse_unused(set(trained.pretrained.weights) - loader.used, model)
            yield batch

    metrics = exact(loader.stock_metrics or model.metrics())
    measured = [*metrics, *([table] if table and table not in metrics else [])]
    is_validation = not request.data and split_word(split or "val") == "val"
    with out_of_memory_in_evaluation(), determinism.explained():
        count, scores = evaluate(
            outputs,
            weights,
            measured,
            loader.size,
            Hosts(),
            loader.shrink_batches,
            model.best_metric,
        )
        for other in trained.stock_evaluators if is_validation else ():
            if other is not loader:
                scores |= evaluate(
                    other.outputs, weights, other.stock_metrics, other.size, Hosts()
                )[1]
    if predictions and table:
        guard.write(predictions, to_csv(_rows(table, model, loader, count)))
    if sheet:
        guard.write(sheet, encode_png(_sheet(model, weights, loader, metrics)))
        log.info("Drew %s", sheet)
    figures = {name.removeprefix("validation_"): value for name, value in scores.items()}
    return {"count": count, **figures, **notes}


def _refuse_unused(names: set[str], model: Experiment) -> None:
    optional = model.optional_weights
    if unused := [name for name in names if not matches(name, optional)]:
        raise InputError(
            f"--load: the model has no use for these. Check its config:{listing(sorted(unused))}"
        )


def _sheet(
    model: Experiment, weights: Weights, loader: Evaluator, metrics: list[Inferencer]
) -> Array:
    plots = list(pictures_of(metrics).values())
    if (mistakes := draw_mistakes(model, weights, loader, metrics, _DRAWN)) is None:
        if isinstance(model, Sampler) and not model.worst_by(["loss"]):
            raise InputError("--sheet: no figure ranks this model's examples. Use sample.")
        loader.decisions.eval_batch_size = 1  # at which a batch's mean loss is the example's
        metrics = [Mean("loss")]
        evaluate(loader.outputs, weights, metrics, loader.size, Hosts())
        mistakes = draw_mistakes(model, weights, loader, metrics, _DRAWN)
    if mistakes is None:
        raise InputError(
            "--sheet: no figure ranks the examples. Give each one's loss to "
            "current_tower().report(loss=...), or set trainer.eval_batch_size=1."
        )
    return stacked([mistakes, *([stacked(plots, axis=1)] if plots else [])])


def _rows(table: Metric, model: Experiment, loader: Evaluator, count: int) -> list[list[Any]]:
    """Return the table of --predictions. Files lose their folders if their names are distinct."""
    names = [loader.name(index) for index in range(count)]
    bare = [PurePosixPath(name).name for name in names]
    columns = {"file": bare if len(set(bare)) == count else names}
    columns |= {name: list(map(_cell, values)) for name, values in table.example_values().items()}
    if isinstance(model, DatasetExperiment) and model.config.dataset.path:
        split = model.data.splits[-1]
        if names == [split.name(index) for index in range(len(split))]:
            columns.setdefault("path", list(map(split.image_source.where, split.rows.tolist())))
    return [list(columns), *map(list, zip(*columns.values()))]


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return float(str(value)) if value.ndim == 0 and value.dtype.kind == "f" else value.tolist()
