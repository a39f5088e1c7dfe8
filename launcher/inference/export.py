"""Exports a trained model. A graph is read back and verified before it is written to --out."""

import collections
import io
import json
import math
import statistics
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack.tfutils.tower import PredictTowerContext

from launcher.checkpoint.weights import ABOUT, load_weights, upstream_arrays
from launcher.compat.tensorflow_internals import fold_batch_norms
from launcher.core.arrays import Array, generator
from launcher.core.errors import Failure, InputError
from launcher.core.files import to_json
from launcher.dataflows.datasets.wnids import english_names
from launcher.distributed.devices import Devices
from launcher.inference.export_formats import FORMATS, Network, Served
from launcher.inference.outputs import Outputs
from launcher.inference.trained import Trained
from launcher.models import registry
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from launcher.models.base.weight_slots import constant_weights

TOLERANCE = 1e-4  # times an output's largest value, if that is above 1

_TRIES = 3
_TEST_IMAGE_SIDE = 71  # This is used where the model takes any size. No stride divides it.
_BENCHMARK_SECONDS = 2
_BENCHMARK_BATCH = 32


def export_model(trained: Trained, kind: str, out: Path, benchmark: bool) -> Iterator[str]:
    """Export a model, with a JSON description beside it unless the format is npz.

    Args:
        trained: The model and its weights.
        kind: "npz", or a key of `FORMATS`.
        out: The file to write or, for a SavedModel, the folder.
        benchmark: Whether to time the export too.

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
    outputs.check(out)
    if is_folder:
        _check_saved_model_folder(out, trained)
    outputs.check(json_path, (".json",))
    if json_path.is_file() and not _is_description(json_path):
        raise InputError(
            f"{json_path}: is not an export's description, and would be overwritten. "
            "Choose another --out."
        )
    served, model = _serving_graph(trained), trained.model
    spec = model.served_input()
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "export")
        FORMATS[kind].write(served, draft)
        # A GPU's kernels round in other ways, which says nothing about the export.
        cpu, tower = Devices(threads=model.devices.threads), Tower(model.config.trainer.seed)
        network = FORMATS[kind].open(served, draft, cpu)
        reference = Predictor(model.serve, trained.pretrained.values, cpu, tower, [spec])
        difference = _verify(network, served.outputs, reference, spec)
        if benchmark and model.devices.gpus:
            network = FORMATS[kind].open(served, draft, model.devices)
        for file in sorted(draft.rglob("*")) if is_folder else [draft]:
            if file.is_file():
                outputs.write(out / file.relative_to(draft), file.read_bytes())
    if is_folder:
        # This SavedModel has only constants, so remove the variables of an earlier one.
        for stale in (out / "variables").glob("variables.*"):
            stale.unlink()
        (out / "variables").mkdir(exist_ok=True)
    outputs.write(json_path, to_json(served.description))
    yield (
        f"{out}: read back, and within {difference:.1e} of the checkpoint. "
        f"{json_path} describes it."
    )
    if benchmark:
        latency = _median_seconds(network, _test_input(spec, 1, 0))
        yield f"latency: {1000 * latency:.2f} ms at batch 1"
        seconds = _median_seconds(network, _test_input(spec, _BENCHMARK_BATCH, 0))
        yield f"throughput: {_BENCHMARK_BATCH / seconds:,.0f} images/s at batch {_BENCHMARK_BATCH}"


def _check_saved_model_folder(out: Path, trained: Trained) -> None:
    if out.exists() and not (
        out.is_dir() and ((out / "saved_model.pb").exists() or not any(out.iterdir()))
    ):
        raise InputError(
            f"--out {out}: exists and is not a SavedModel, so it is left alone. Choose another."
        )
    if Path(trained.pretrained.name).resolve().is_relative_to((out / "variables").resolve()):
        raise InputError(
            f"--out {out}: holds the weights that are exported, so it is left alone. Choose "
            "another."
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
    outputs.check(out, (".npz",))
    if out.is_file() and out.stat().st_size and not _is_exported_npz(out):
        raise InputError(
            f"--out {out}: was not written by an export, so it is left alone. Choose another."
        )
    pretrained, config = trained.pretrained, trained.model.config.model_dump(mode="json")
    about = json.dumps(
        pretrained.about()
        | {
            "experiment": trained.name,
            "config": config,
            "val_fingerprint": pretrained.val_fingerprint,
        }
    )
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


def _serving_graph(trained: Trained) -> Served:
    """Build the model's `serve` graph with the weights as constants, and describe it."""
    model, spec = trained.model, trained.model.served_input()
    if None in spec.shape[-1:].as_list():
        raise InputError(
            f"{trained.name}: the last dimension of its input is unknown. Set model.image_shape."
        )
    with tf.Graph().as_default() as graph:
        tfv1.set_random_seed(model.config.trainer.seed)
        x = tfv1.placeholder(spec.dtype, [None, *spec.shape[1:]], spec.name)
        with (
            PredictTowerContext("model"),
            Tower().active(),
            constant_weights(trained.pretrained.values),
        ):
            results = model.serve(x)
        outputs = {name: tf.identity(tensor, name) for name, tensor in results.items()}
    names = [tensor.op.name for tensor in outputs.values()]
    description = {
        "experiment": registry.short_name(trained.name),
        "inputs": {spec.name: _describe_tensor(x)},
        "outputs": {tensor.op.name: _describe_tensor(tensor) for tensor in outputs.values()},
        "class_names": english_names(model.class_names),
    }
    if spec.dtype == tf.uint8:
        description["pixels"] = (
            "[batch, height, width, channels] of 0 to 255, grey or RGB. null is any size."
        )
    crop = model.crop() if hasattr(model, "crop") else None
    if crop:
        description["preparation"] = {"resize": crop.interpolation, "centre_crop_share": crop.share}
    return Served(_compact(graph.as_graph_def(), names), spec.name, names, description)


def _compact(graph: tfv1.GraphDef, outputs: list[str]) -> tfv1.GraphDef:
    """Prune the graph to `outputs`, and fold tensorpack's BatchNorm; ours is folded already."""
    graph = tfv1.graph_util.extract_sub_graph(graph, outputs)
    norms = [node for node in graph.node if node.op.startswith("FusedBatchNorm")]
    if not norms:
        return graph
    # Tensorpack ends each layer with an Identity, which hides the convolution from the folding.
    # Bypass it, unless another op reads it too.
    readers = collections.Counter(name for node in graph.node for name in node.input)
    sources = {
        node.name: node.input[0]
        for node in graph.node
        if node.op == "Identity" and readers[node.name] == 1
    }
    for node in norms:
        while node.input[0] in sources:
            node.input[0] = sources[node.input[0]]
    folded = fold_batch_norms(tfv1.graph_util.extract_sub_graph(graph, outputs))
    return tfv1.graph_util.extract_sub_graph(folded, outputs)


def _describe_tensor(tensor: tf.Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype.name, "shape": tensor.shape.as_list() if tensor.shape else None}


def _test_input(spec: tf.TensorSpec, count: int, seed: int) -> Array:
    """Return a batch of noisy waves, which excite a network more like photos than noise does."""
    rng = generator("export", seed)
    shape = [count, *(side or _TEST_IMAGE_SIDE for side in spec.shape[1:])]
    phase = sum(indices * rng.uniform(0, 0.4) for indices in np.indices(shape, sparse=True))
    values = 0.5 + 0.4 * np.sin(phase) + rng.uniform(-0.1, 0.1, shape)
    return (values * (255 if spec.dtype == tf.uint8 else 1)).astype(spec.dtype.as_numpy_dtype)


def _verify(network: Network, names: list[str], reference: Any, spec: tf.TensorSpec) -> float:
    """Return the largest difference from `reference` at two batch sizes, or raise Failure.

    An argmax may flip on a near tie, so a mismatch is retried with other inputs.
    """
    for seed in range(_TRIES):
        differences = []
        for x in (_test_input(spec, count, seed) for count in (1, 3)):
            exported = network(x)
            for got, wanted in zip((exported[name] for name in names), reference(x).values()):
                scale = max(np.abs(wanted).max(), 1) if wanted.dtype.kind == "f" else 1
                same_shape = got.shape == wanted.shape
                differences.append(
                    np.abs(got.astype(float) - wanted).max() / scale if same_shape else math.inf
                )
        worst = float(np.max(differences))
        if worst <= TOLERANCE:
            return worst
    raise Failure(
        f"The export differs from the checkpoint by {worst:.1e}, more than {TOLERANCE}, and was "
        "not written."
    )


def _median_seconds(network: Network, x: Array) -> float:
    network(x)  # The first call warms up.
    times: list[float] = []
    while len(times) < 3 or sum(times) < _BENCHMARK_SECONDS:
        started = time.perf_counter()
        network(x)
        times.append(time.perf_counter() - started)
    return statistics.median(times)
