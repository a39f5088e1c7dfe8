"""Writes a graph of constants in each format, and opens it again as another program would."""

import dataclasses
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.distributed.devices import Devices

Network = Callable[..., dict[str, Array]]  # takes an array for each input

_ONNX_OPSET = 17


@dataclasses.dataclass(frozen=True)
class Served:
    """A graph to export, with the names of its input and output ops and its JSON description."""

    graph: tfv1.GraphDef
    inputs: list[str]
    outputs: list[str]
    description: dict[str, Any]


class Format(NamedTuple):
    """An export format: `write` saves a graph to a path, and `open` loads it as a callable."""

    write: Callable[[Served, Path], None]
    open: Callable[[Served, Path, Devices], Network]


def _write_frozen(served: Served, path: Path) -> None:
    path.write_bytes(served.graph.SerializeToString())


def _open_frozen(served: Served, path: Path, devices: Devices) -> Network:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tfv1.GraphDef.FromString(path.read_bytes()), name="")
    session = tfv1.Session(graph=graph, config=devices.session_config())
    fetches = {name: f"{name}:0" for name in served.outputs}
    feeds = [f"{name}:0" for name in served.inputs]
    return lambda *arrays: session.run(fetches, dict(zip(feeds, arrays)))


def _write_saved_model(served: Served, path: Path) -> None:
    with (
        tf.Graph().as_default() as graph,
        tfv1.Session(config=tfv1.ConfigProto(device_count={"GPU": 0})) as session,
    ):
        tf.import_graph_def(served.graph, name="")
        inputs = {name: graph.get_tensor_by_name(f"{name}:0") for name in served.inputs}
        outputs = {name: graph.get_tensor_by_name(f"{name}:0") for name in served.outputs}
        tfv1.saved_model.simple_save(session, str(path), inputs, outputs)


def _open_saved_model(served: Served, path: Path, devices: Devices) -> Network:
    session = tfv1.Session(graph=tf.Graph(), config=devices.session_config())
    meta_graph = tfv1.saved_model.load(session, ["serve"], str(path))
    signature = meta_graph.signature_def["serving_default"]
    fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
    feeds = [signature.inputs[name].name for name in served.inputs]
    return lambda *arrays: session.run(fetches, dict(zip(feeds, arrays)))


def _write_onnx(served: Served, path: Path) -> None:
    if not all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime"))):
        raise InputError(
            "--format onnx needs tf2onnx and onnxruntime. Install launcher with its onnx extra."
        )
    import tf2onnx

    model, _ = tf2onnx.convert.from_graph_def(
        served.graph,
        input_names=[f"{name}:0" for name in served.inputs],
        output_names=[f"{name}:0" for name in served.outputs],
        opset=_ONNX_OPSET,
        tensors_to_rename={f"{name}:0": name for name in (*served.inputs, *served.outputs)},
    )
    # The converter leaves what it cannot convert as it is, and only logs that.
    if unknown := sorted({node.op_type for node in model.graph.node if not _in_onnx(node)}):
        raise InputError(
            f"--format onnx cannot express these ops of the model: {', '.join(unknown)}. Use "
            "--format saved-model, or leave them out of serve()."
        )
    model.metadata_props.add(key="description", value=json.dumps(served.description))
    path.write_bytes(model.SerializeToString())


def _in_onnx(node: Any) -> bool:
    import onnx

    return onnx.defs.has(node.op_type, node.domain)


def _open_onnx(served: Served, path: Path, devices: Devices) -> Network:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = devices.threads
    session = onnxruntime.InferenceSession(
        path.read_bytes(), options, providers=["CPUExecutionProvider"]
    )

    def network(*arrays: Array) -> dict[str, Array]:
        feeds = dict(zip(served.inputs, arrays))
        return dict(zip(served.outputs, session.run(served.outputs, feeds)))

    return network


FORMATS = {
    "frozen": Format(_write_frozen, _open_frozen),
    "saved-model": Format(_write_saved_model, _open_saved_model),
    "onnx": Format(_write_onnx, _open_onnx),
}
