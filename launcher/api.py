"""`run`, `evaluate` and `load`, which can be called again and again."""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.assembly.request import Request
from launcher.checkpoint.places import store_at
from launcher.checkpoint.store import RunStore, WorkerStore
from launcher.compat.startup import restoring_eager_mode, start_tensorflow
from launcher.compat.stock_dataflows import ending_workers
from launcher.core import console, signals
from launcher.core.environment import local_path, place_of
from launcher.core.errors import InputError
from launcher.core.objects import OBJECTS
from launcher.distributed.hosts import membership
from launcher.models import registry

if TYPE_CHECKING:
    from launcher.inference.serving import LoadedModel

PathLike = str | Path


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
    with _borrowed_process(trust_code), contextlib.ExitStack() as stack:
        name = registry.canonical(experiment)
        request = Request(
            config, set, data, load, trainer, gpus, fake, dry_run, force, allow_changes, fork
        )
        _ = request.layers  # A config's mistakes need not wait for TensorFlow.
        if fork is not None and (load or not str(fork)):
            raise InputError("--fork should name a run or a checkpoint, and cannot go with --load.")
        if fake and dir is None:
            dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="launcher-fake-"))
        store = _open_store(dir or Path("runs", registry.short_name(name)))
        start_tensorflow()
        from launcher.engine.train import train

        return train(name, request, store)


def debug(experiment: str, request: Request, dir: str | None, is_json: bool) -> dict[str, Any]:
    """Do the command `debug`. It reads a run only if `dir` names one."""
    with _borrowed_process(trust_code=False):
        name = registry.canonical(experiment)
        _ = request.layers
        store = _open_store(dir or Path("runs", registry.short_name(name)))
        start_tensorflow()
        from launcher.engine.debug import debug

        request = dataclasses.replace(request, force=request.force or not dir)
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

        name = registry.canonical(target) if isinstance(target, type) else str(target)
        request = Request(config, set, data, load, gpus=gpus, tta=tta)
        return evaluate_trained(name, request, table, picture, split)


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

        name = registry.canonical(target) if isinstance(target, type) else str(target)
        return LoadedModel(open_trained(name, Request(config, set, None, load, gpus=gpus)))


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
