"""Exports a trained model. A graph is read back and verified before it is written to --out."""

import contextlib
import io
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from launcher.assembly.weights import ABOUT, load_weights, upstream_arrays
from launcher.core.errors import Failure, InputError
from launcher.core.files import NO_ROOM, to_json
from launcher.distributed.devices import Devices
from launcher.inference.export.comparison import (
    Candidate,
    ExportData,
    compare,
    median_seconds,
    verify,
)
from launcher.inference.export.formats import FORMATS
from launcher.inference.export.graph import Calibration, Served, serving_graph
from launcher.inference.outputs import Outputs
from launcher.inference.serving import serving, serving_part
from launcher.inference.trained import Trained
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from launcher.models.layers.quantization import marking_ranges

_BENCHMARK_BATCH = 32


def export_model(
    trained: Trained,
    kind: str,
    out: Path,
    benchmark: bool,
    data: ExportData | None = None,
    int8: float | None = None,
    part: str | None = None,
) -> Iterator[str]:
    """Export a model, with a JSON description beside it unless the format is npz.

    Args:
        trained: The model and its weights.
        kind: "npz", or a key of `FORMATS`.
        out: The file to write or, for a SavedModel, the folder.
        benchmark: Whether to time the export too.
        data: With this, the export is evaluated beside the float model.
        int8: To quantise it, which needs `data`: the share of its score that it may lose.
        part: The name of the part to export, or None for the whole model.

    Yields:
        The lines to print.

    Raises:
        InputError: `out` must not be overwritten, or the model cannot be exported this way.
        Failure: The export's results differ from the checkpoint's.
    """
    outputs = trained.outputs("--out")
    if kind == "npz":
        if benchmark:
            raise InputError(
                "--benchmark needs a format that can be run, and --format npz holds only weights."
            )
        yield _export_npz(trained, out, outputs)
        return
    is_folder = kind == "saved-model"
    json_path = out / "description.json" if is_folder else out.parent / f"{out.name}.json"
    is_ours = _is_description(json_path)
    outputs.check(out, is_ours=is_ours)
    if is_folder:
        _check_saved_model_folder(out, is_ours)
    outputs.check(json_path, (".json",), is_ours=True)
    if json_path.is_file() and not is_ours:
        raise InputError(
            f"{json_path}: is not an export's description, and would be overwritten. "
            "Choose another --out."
        )
    model, weights = trained.model, trained.pretrained.values
    specs, function = serving_part(model, part) if part else serving(model, weights)
    served = serving_graph(trained, specs, function)
    with _scratch_folder() as scratch:
        draft = Path(scratch, "export")
        FORMATS[kind].write(served, draft)
        # A GPU's kernels round in other ways, which says nothing about the export.
        cpu = Devices(
            threads=model.devices.threads, fast_cpu_kernels=model.devices.fast_cpu_kernels
        )
        tower = Tower(model.config.trainer.seed, winograd=False)
        network = FORMATS[kind].open(served, draft, cpu)
        reference = Predictor(function, weights, cpu, tower, specs)
        difference = verify(network, served.outputs, reference, specs)
        candidates = [Candidate("float32", _size(draft), network)]
        summary = f"read back, and within {difference:.1e} of the checkpoint"
        if data and int8 is not None:
            with marking_ranges():
                served = serving_graph(trained, specs, function)
            draft = Path(scratch, "int8")
            summary = _write_int8(kind, served, draft, data)
            network = FORMATS[kind].open(served, draft, cpu)
            candidates.append(Candidate("int8", _size(draft), network))
        else:
            size = sum(weights[name].nbytes for name in reference.used)
            candidates.insert(
                0,
                Candidate(
                    "checkpoint", size, lambda *x: dict(zip(served.outputs, reference(*x).values()))
                ),
            )
        measured = compare(model, weights, candidates, data) if data else None
        if measured and int8 is not None and not measured.loss <= int8:
            raise Failure(
                f"In 8 bits the model is {measured.loss:.1%} worse, so it was not written. Train "
                "it with model.quantization_aware, leave out --int8, or accept that with a higher "
                f"--int8-tolerance than {int8:g}.\n{measured.table}"
            )
        if benchmark and model.devices.gpus:
            network = FORMATS[kind].open(served, draft, model.devices)
        written = filter(Path.is_file, sorted(draft.rglob("*")) if is_folder else [draft])
        files = {out / file.relative_to(draft): file.read_bytes() for file in written}
    outputs.write_together({json_path: to_json(served.description)} | files)
    if is_folder:
        (out / "variables").mkdir(exist_ok=True)
    yield f"{out}: {summary}. {json_path} describes it."
    if measured:
        yield measured.table
    if measured and int8 is not None:
        yield f"The int8 model {measured.verdict}"
    if benchmark:
        latency = median_seconds(network, specs, 1)
        yield f"latency: {1000 * latency:.2f} ms at batch 1"
        seconds = median_seconds(network, specs, _BENCHMARK_BATCH)
        yield f"throughput: {_BENCHMARK_BATCH / seconds:,.0f} images/s at batch {_BENCHMARK_BATCH}"


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    """Yield a folder for drafts. TensorFlow and Python each have an error for a full disk."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield folder
    except (OSError, tf.errors.OpError) as error:
        if not (reasons := [text for text in map(os.strerror, NO_ROOM) if text in str(error)]):
            raise
        raise Failure(
            f"The export cannot be drafted in {tempfile.gettempdir()} ({reasons[0]}), so nothing "
            "was written. Make room there, or set TMPDIR."
        ) from error


def _write_int8(kind: str, served: Served, path: Path, data: ExportData) -> str:
    """Write the 8-bit export, and say where its ranges come from."""
    write = FORMATS[kind].write_int8
    assert write
    examples: Calibration
    if served.has_layer_norm:
        examples, ranges = [], "with ranges that it measures as it runs, because it has LayerNorm"
    else:
        examples, source = data.calibration()
        ranges = f"calibrated on {source}"
    if served.has_learned_ranges:
        ranges = "with the ranges that it learned in training"
    served.description["int8"] = ranges
    write(served, path, examples)
    return f"in 8 bits, {ranges}"


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _check_saved_model_folder(out: Path, is_ours: bool) -> None:
    names = (path.name for path in out.iterdir()) if out.is_dir() else ()
    is_free = not out.is_file() and all(name.startswith(".partial-") for name in names)
    if not (is_ours or is_free):
        raise InputError(
            f"--out {out}: exists and is not a SavedModel that export wrote, so it is left alone. "
            "Choose another."
        )


def _is_description(path: Path) -> bool:
    try:
        return {"experiment", "inputs", "outputs"} <= set(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return False


def _is_exported_npz(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{ABOUT}.npy" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def _export_npz(trained: Trained, out: Path, outputs: Outputs) -> str:
    if out.suffix.lower() != ".npz":
        raise InputError(f"--out {out}: should end in .npz.")
    outputs.check(out, (".npz",), is_ours=True)
    if out.is_file() and out.stat().st_size and not _is_exported_npz(out):
        raise InputError(
            f"--out {out}: was not written by an export, so it is left alone. Choose another."
        )
    pretrained, config = trained.pretrained, trained.model.config.model_dump(mode="json")
    record = pretrained.record().replace(
        experiment=trained.name, config=config, val_fingerprint=pretrained.val_fingerprint
    )
    about = json.dumps(record.stored())
    arrays = (
        pretrained.weights
        | upstream_arrays(pretrained.upstream)
        | {ABOUT: np.frombuffer(about.encode(), np.uint8)}
    )
    file = io.BytesIO()
    np.savez(file, **arrays)  # type: ignore[arg-type]
    outputs.write(out, file.getvalue())
    if load_weights(out).fingerprint() != pretrained.fingerprint():
        raise Failure(f"{out}: differs from the checkpoint when it is read back.")
    return f"{out}: read back, and all {len(pretrained.weights)} variables equal the checkpoint's."
