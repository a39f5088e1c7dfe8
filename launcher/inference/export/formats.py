"""Writes a graph of constants in each format, and opens it again as another program would."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.core.errors import InputError
from launcher.distributed.devices import Devices
from launcher.inference.export.graph import Calibration, Network, Served, write_saved_model
from launcher.inference.export.onnx_format import open_onnx, write_onnx, write_onnx_int8
from launcher.inference.export.tflite_format import open_tflite, write_tflite, write_tflite_int8


class Format(NamedTuple):
    """An export format.

    Attributes:
        write: Saves a graph to a path.
        open: Loads that as a callable.
        write_int8: Saves a graph in 8 bits, if the format can.
        modules: What it needs from the extra of its name.
    """

    write: Callable[[Served, Path], None]
    open: Callable[[Served, Path, Devices], Network]
    write_int8: Callable[[Served, Path, Calibration], None] | None = None
    modules: tuple[str, ...] = ()


def _write_frozen(served: Served, path: Path) -> None:
    path.write_bytes(served.graph.SerializeToString())


def _open_frozen(served: Served, path: Path, devices: Devices) -> Network:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tfv1.GraphDef.FromString(path.read_bytes()), name="")
    session = tfv1.Session(graph=graph, config=devices.session_config())
    fetches = {name: f"{name}:0" for name in served.outputs}
    feeds = [f"{name}:0" for name in served.inputs]
    return lambda *arrays: session.run(fetches, dict(zip(feeds, arrays)))


def _open_saved_model(served: Served, path: Path, devices: Devices) -> Network:
    session = tfv1.Session(graph=tf.Graph(), config=devices.session_config())
    meta_graph = tfv1.saved_model.load(session, ["serve"], str(path))
    signature = meta_graph.signature_def["serving_default"]
    fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
    feeds = [signature.inputs[name].name for name in served.inputs]
    return lambda *arrays: session.run(fetches, dict(zip(feeds, arrays)))


FORMATS = {
    "frozen": Format(_write_frozen, _open_frozen),
    "saved-model": Format(write_saved_model, _open_saved_model),
    "onnx": Format(write_onnx, open_onnx, write_onnx_int8, ("tf2onnx", "onnxruntime")),
    "tflite": Format(write_tflite, open_tflite, write_tflite_int8, ("ai_edge_litert",)),
}


def check_installed(kind: str) -> None:
    """Raise `InputError` if the extra of a format is missing."""
    modules = FORMATS[kind].modules if kind in FORMATS else ()
    if not all(map(importlib.util.find_spec, modules)):
        raise InputError(
            f"--format {kind} needs {' and '.join(modules)}. "
            f"Install it: pip install 'launcher[{kind}]'."
        )
