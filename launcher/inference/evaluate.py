"""The scores of a trained model, and the table of --predictions."""

from pathlib import Path, PurePosixPath
from typing import Any

from launcher.assembly.request import Request
from launcher.callbacks.inference_runner import evaluate, out_of_memory_in_evaluation
from launcher.callbacks.metrics.base import Columns, Metric
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.core.files import to_csv
from launcher.core.variables import matches
from launcher.dataflows.datasets.split_names import split_word
from launcher.distributed import determinism
from launcher.distributed.hosts import Hosts
from launcher.inference.trained import open_for_evaluation
from launcher.models.base.experiment import Experiment


def evaluate_trained(
    target: str, request: Request, predictions: Path | None, split: str | None = None
) -> dict[str, Any]:
    """Evaluate a trained model.

    Args:
        target: As for `open_trained`.
        request: As for `open_trained`. It may name other data.
        predictions: A table to write, with a row for each example.
        split: The name of the split to evaluate on, or None for validation.

    Returns:
        `count`, the number of examples, and every metric by name. `fid` comes with the text
        `fid_features`.
    """
    trained, loader = open_for_evaluation(target, request, split)
    model, weights = trained.model, trained.pretrained.values
    log.info("weights: %s\ndata: %s", trained.pretrained.name, model.data_layout)
    notes = model.score_notes()
    table = model.predictions() if predictions else None
    guard = trained.outputs("--predictions")
    if predictions:
        header = to_csv([["file", *table.fetches]]) if isinstance(table, Columns) else b""
        guard.check(predictions, (".csv", ".tsv"), header)
        guard.check_folder(predictions)

    def outputs(*arguments: Any) -> Any:
        for number, batch in enumerate(loader.outputs(*arguments)):
            if number == 0 and request.load and model.config.trainer.strict_load:
                _refuse_unused(set(trained.pretrained.weights) - loader.used, model)
            yield batch

    metrics = [*(loader.stock_metrics or model.metrics()), *([table] if table else [])]
    is_validation = not request.data and split_word(split or "val") == "val"
    with out_of_memory_in_evaluation(), determinism.explained():
        count, scores = evaluate(
            outputs, weights, metrics, loader.size, Hosts(), loader.shrink_batches
        )
        for other in trained.stock_evaluators if is_validation else ():
            if other is not loader:
                scores |= evaluate(
                    other.outputs, weights, other.stock_metrics, other.size, Hosts()
                )[1]
    if predictions and table:
        names = [loader.name(index) for index in range(count)]
        guard.write(predictions, to_csv(_rows(table, names)))
    figures = {name.removeprefix("validation_"): value for name, value in scores.items()}
    return {"count": count, **figures, **notes}


def _refuse_unused(names: set[str], model: Experiment) -> None:
    optional = model.optional_weights
    if unused := [name for name in names if not matches(name, optional)]:
        raise InputError(
            f"--load: the model has no use for these. Check its config:{listing(sorted(unused))}"
        )


def _rows(table: Metric, names: list[str]) -> list[list[Any]]:
    """Return the table of --predictions. Files lose their folders if their names are distinct."""
    bare = [PurePosixPath(name).name for name in names]
    columns = {name: table.kept(name) for name in table.rows}
    cells = [[_cell(value) for value in values] for values in columns.values()]
    return [
        ["file", *columns],
        *map(list, zip(bare if len(set(bare)) == len(bare) else names, *cells)),
    ]


def _cell(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return float(str(value)) if value.ndim == 0 and value.dtype.kind == "f" else value.tolist()
