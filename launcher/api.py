"""`run`, `evaluate`, `load`, `predict` and `export`, which can be called again and again."""

import contextlib
import dataclasses
import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from launcher.assembly.request import Request
from launcher.checkpoint.places import store_at
from launcher.checkpoint.store import RunStore, WorkerStore
from launcher.compat.startup import restoring_eager_mode, start_tensorflow
from launcher.compat.stock_dataflows import ending_workers
from launcher.core import console, signals
from launcher.core.environment import local_path, place_of
from launcher.core.errors import InputError, suggestion
from launcher.core.objects import OBJECTS
from launcher.core.paths import given_path
from launcher.distributed.hosts import membership
from launcher.models import registry

if TYPE_CHECKING:
    from launcher.inference.serving import LoadedModel

PathLike = str | Path

EXPORT_FORMATS = ("saved-model", "frozen", "onnx", "tflite", "npz")


def run(
    experiment: str | type,
    *,
    config: PathLike | Mapping[str, Any] | None = None,
    set: Sequence[str] = (),
    data: PathLike | Sequence[PathLike] | None = None,
    dir: PathLike | None = None,
    load: PathLike | None = None,
    trainer: str | None = None,
    gpus: str | Sequence[int] | None = None,
    fake: bool = False,
    dry_run: bool = False,
    force: bool = False,
    allow_changes: bool = False,
    fork: PathLike | None = None,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """Train an experiment, or resume the run in `dir`.

    Args:
        experiment: A registered name, `file.py:Class`, `module:Class`, or the class itself.
        config: A JSON or YAML file, or its content as a mapping.
        set: Assignments such as "trainer.seed=1", which override `config`.
        data: The data's folder or file, or a built-in name; or a list of paths to join.
        dir: The run folder, or an s3://, gs:// or az:// URL. By default, runs/EXPERIMENT.
        load: Weights to start from: a run, a checkpoint, an .npz, a .safetensors or hf:OWNER/NAME.
        trainer: auto, simple, replicated or parameter-server.
        gpus: The GPUs to use. By default, all.
        fake: Whether to train on constant input, to measure the model alone.
        dry_run: Whether to only check everything and print the plan.
        force: Whether to replace the run in `dir`.
        allow_changes: Whether to resume although the config, the data or the code differ.
        fork: A run or one of its checkpoints, as which a new run in `dir` begins.
        trust_code: Whether to import code that a run or an export names, and you have never run.

    Returns:
        The rows of stats.json, one for each epoch.

    Raises:
        InputError: An argument, a key or a file is wrong.
        Failure: Training could not continue.
        Stopped: A signal stopped the run, which has saved.
    """
    request = Request(
        config, set, data, load, trainer, gpus, fake, dry_run, force, allow_changes, fork
    )
    return run_request(experiment, request, dir, trust_code)


def run_request(
    experiment: str | type, request: Request, dir: PathLike | None, trust_code: bool = False
) -> list[dict[str, Any]]:
    """Do the command `run`."""
    with _borrowed_process(trust_code), contextlib.ExitStack() as stack:
        name = registry.canonical(experiment)
        _ = request.layers  # A config's mistakes need not wait for TensorFlow.
        if request.fork is not None and (request.load or not str(request.fork)):
            raise InputError("--fork should name a run or a checkpoint, and cannot go with --load.")
        if request.fake and dir is None:
            dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="launcher-fake-"))
        store = _open_store(dir or Path("runs", registry.short_name(name)))
        start_tensorflow()
        from launcher.engine.train import train

        return train(name, request, store)


def debug(
    experiment: str, request: Request, dir: str | None, is_json: bool, chart: Path | None = None
) -> dict[str, Any]:
    """Do `debug` or, given a `chart` to draw, --find-rate. It reads a run only if `dir` is one."""
    with _borrowed_process(trust_code=False):
        name = registry.canonical(experiment)
        _ = request.layers
        store = _open_store(dir or Path("runs", registry.short_name(name)))
        start_tensorflow()
        from launcher.engine.debug import debug
        from launcher.engine.range_test import find_rate

        request = dataclasses.replace(request, force=request.force or not dir)
        if chart:
            return find_rate(name, request, store, chart)
        return debug(name, request, store, sys.stderr if is_json else None)


def evaluate(
    target: PathLike | type,
    *,
    config: PathLike | Mapping[str, Any] | None = None,
    set: Sequence[str] = (),
    data: PathLike | Sequence[PathLike] | None = None,
    load: PathLike | None = None,
    gpus: str | Sequence[int] | None = None,
    predictions: PathLike | None = None,
    sheet: PathLike | None = None,
    split: str | None = None,
    tta: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Evaluate a run, or an experiment with other weights.

    Args:
        target: A run folder, one of its checkpoints, or an experiment as for `run`.
        config: A JSON or YAML file, or a mapping, which overrides the weights' own config.
        set: Assignments such as "trainer.eval_batch_size=8", which override `config`.
        data: The data to evaluate on. By default, the run's validation examples.
        load: The weights, if `target` is an experiment.
        gpus: The GPUs to use. By default, all.
        predictions: A CSV file that gets a row for each example.
        sheet: A PNG file that gets the worst examples, with the truth and the prediction.
        split: train, val or test. Training examples are evaluated without augmentation.
        tta: Whether to average over the flips that the model was trained with.
        trust_code: Whether to import code that a run or an export names, and you have never run.

    Returns:
        `count`, the number of examples, and each metric by name. The best metric comes with
        NAME_low and NAME_high, the ends of its 95% interval.

    Raises:
        InputError: An argument, a key or a file is wrong.
        Failure: The evaluation could not be done.
        Stopped: A signal stopped it.
    """
    with _borrowed_process(trust_code):
        table = local_path(predictions, "--predictions") if predictions else None
        picture = local_path(sheet, "--sheet") if sheet else None
        if picture and picture.suffix.lower() != ".png":
            raise InputError(f"--sheet {picture}: should end in .png.")
        start_tensorflow()
        from launcher.inference.evaluate import evaluate_trained

        request = Request(config, set, data, load, gpus=gpus, tta=tta)
        return evaluate_trained(_name_of(target), request, table, picture, split)


def load(
    target: PathLike | type,
    *,
    config: PathLike | Mapping[str, Any] | None = None,
    set: Sequence[str] = (),
    load: PathLike | None = None,
    gpus: str | Sequence[int] | None = None,
    trust_code: bool = False,
) -> "LoadedModel":
    """Load a trained model as a function from arrays to a dict of arrays.

    The arguments are those of `evaluate`. A run gives its best checkpoint. No data is read.

    Raises:
        InputError: An argument, a key or a file is wrong.
    """
    with _borrowed_process(trust_code):
        start_tensorflow()
        from launcher.inference.serving import LoadedModel
        from launcher.inference.trained import open_trained

        request = Request(config, set, None, load, gpus=gpus)
        return LoadedModel(open_trained(_name_of(target), request))


def predict(
    target: PathLike | type,
    inputs: Any,
    *,
    out: PathLike | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    set: Sequence[str] = (),
    load: PathLike | None = None,
    gpus: str | Sequence[int] | None = None,
    features: bool = False,
    format: str | None = None,
    tile: int | None = None,
    level: int | None = None,
    mpp: float | None = None,
    tta: bool = False,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """Run a trained model on images of any size, with the preprocessing of its run.

    The arguments that `evaluate` has mean the same here.

    Args:
        inputs: A file, a folder, a URL or an array of [height, width, channels]; or a list of them.
        out: A folder or a URL. The results are then written there, as the command writes them, and
            not returned. Slides, videos and `format` need it.
        features: Whether to compute a classifier's features, in place of its predictions.
        format: coco, to write a COCO data set.
        tile: The side of the overlapping tiles in which a detector looks at a large image.
        level: The level at which slides are read.
        mpp: The micrometres a pixel at which slides are read.

    Returns:
        A dict for each image. Masks, boxes and keypoints are in the pixels of that image.

    Raises:
        InputError: An argument, a key or a file is wrong.
        Failure: With `out`, some inputs could not be read. The others are done.
        Stopped: A signal stopped it.
    """
    with _borrowed_process(trust_code):
        start_tensorflow()
        from launcher.dataflows.datasets.probe import index_inputs
        from launcher.inference import predict as command
        from launcher.inference.trained import open_trained

        is_one = isinstance(inputs, PathLike) or not isinstance(inputs, Iterable)
        is_one |= hasattr(inputs, "shape") and np.ndim(inputs) < 4
        given = [
            given_path(each, "inputs") if isinstance(each, PathLike) else np.asarray(each)
            for each in ([inputs] if is_one else inputs)
        ]
        if out is None and (format or level is not None or mpp is not None):
            raise InputError("format, level and mpp are for results in files. Give out too.")
        if out is not None and not (given and all(isinstance(each, Path) for each in given)):
            raise InputError("out takes the results of files. Give paths, or leave it out.")
        own: list[Any] = []
        for are_paths, alike in itertools.groupby(given, lambda each: isinstance(each, Path)):
            group: list[Any] = list(alike)
            own += [index_inputs(group)] if are_paths else group
        request = Request(config, set, None, load, gpus=gpus, tta=tta)
        trained = open_trained(_name_of(target), request)
        options = command.Options(features, format, tile, level, mpp)
        if out is None:
            return command.predict_in_memory(command.task_of(trained, options), own)
        command.predict_files(trained, own[0], given_path(out, "out"), options)
        return []


def export(
    target: PathLike | type,
    out: PathLike,
    *,
    format: str,
    config: PathLike | Mapping[str, Any] | None = None,
    set: Sequence[str] = (),
    data: PathLike | Sequence[PathLike] | None = None,
    load: PathLike | None = None,
    gpus: str | Sequence[int] | None = None,
    int8: bool = False,
    int8_tolerance: float = 0.05,
    part: str | None = None,
    benchmark: bool = False,
    trust_code: bool = False,
) -> Path:
    """Export a trained model for other programs, and verify the export.

    The arguments that `evaluate` has mean the same here.

    Args:
        out: The file to write; for saved-model, a folder.
        format: saved-model, frozen, onnx, tflite or npz.
        int8: Whether to quantise an onnx or a tflite export.
        int8_tolerance: The share of its score that such an export may lose, and be written.
        part: encoder or decoder, to export only that of a vqvae or a vae.
        benchmark: Whether to also measure latency and throughput.

    Returns:
        The path of the export.

    Raises:
        InputError: An argument, a key or a file is wrong.
        Failure: The export does not compute what the model does.
    """
    with _borrowed_process(trust_code):
        request, path = Request(config, set, data, load, gpus=gpus), local_path(out, "out")
        options = (int8, int8_tolerance, part, benchmark)
        for line in export_lines(_name_of(target), request, format, path, *options):
            console.log.info("%s", line)
        return path


def export_lines(
    target: str,
    request: Request,
    kind: str,
    out: Path,
    int8: bool,
    tolerance: float,
    part: str | None,
    benchmark: bool,
) -> Iterator[str]:
    """Do the command `export`, and yield the lines to print."""
    if kind not in EXPORT_FORMATS:
        raise InputError(f"There is no format {kind}. {suggestion(kind, EXPORT_FORMATS)}")
    if int8 and kind not in ("onnx", "tflite"):
        raise InputError(f"--int8 needs --format onnx or tflite, not {kind}.")
    if not tolerance >= 0:
        raise InputError(f"--int8-tolerance {tolerance}: should be 0 or more.")
    if request.data and kind == "npz":
        raise InputError("--data evaluates an export, and --format npz holds only weights.")
    if part and (int8 or request.data or kind == "npz"):
        raise InputError("--part cannot go with --int8, --data or --format npz. Leave one out.")
    start_tensorflow()
    from launcher.inference.export.command import export_model
    from launcher.inference.export.comparison import open_with_data
    from launcher.inference.export.formats import check_installed
    from launcher.inference.trained import open_trained

    check_installed(kind)
    trained, data = None, None
    if int8 or request.data or (kind == "tflite" and not part):
        try:
            trained, data = open_with_data(target, request)
        except InputError as error:
            if int8 or request.data:
                raise
            trained = open_trained(target, request)
            console.log.info("The export will not be evaluated. %s", error)
    trained = trained or open_trained(target, request)
    return export_model(trained, kind, out, benchmark, data, tolerance if int8 else None, part)


def _name_of(target: PathLike | type) -> str:
    return registry.canonical(target) if isinstance(target, type) else str(target)


def _open_store(given: PathLike) -> RunStore:
    place = place_of(given, "--dir")
    if membership().rank == 0:
        return store_at(place)
    return WorkerStore(str(place), str(place) if isinstance(place, Path) else tempfile.gettempdir())


@contextlib.contextmanager
def _borrowed_process(trust_code: bool) -> Iterator[None]:
    """Take over the signal handlers, the loggers, `sys.path` and eager mode, and give them back."""
    registry.stop_if_importing()
    OBJECTS.forget()
    with (
        signals.handled(may_exit=False),
        console.captured(),
        registry.restoring_sys_path(),
        restoring_eager_mode(),
        ending_workers(),
        registry.trusting_all(trust_code),
    ):
        yield
