"""TensorFlow Lite (LiteRT), in float32 or in 8 bits. Inputs and outputs keep their types."""

import copy
import dataclasses
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

from launcher.compat.tensorflow_internals import eager_thread
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.distributed.devices import Devices
from launcher.inference.export.graph import Calibration, Network, Served, write_saved_model
from launcher.models.layers.boxes import SUPPRESSION


def write_tflite(served: Served, path: Path) -> None:
    """Write the float32 model."""
    path.write_bytes(_converted(served))


def write_tflite_int8(served: Served, path: Path, calibration: Calibration) -> None:
    """Write the model in 8 bits. Without examples, activations get their ranges as it runs."""
    if any(f"/{SUPPRESSION}/" in node.name for node in served.graph.node):
        raise InputError(
            "--int8: TFLite would also round the boxes and their suppression to 256 levels. Use "
            "--format onnx, or leave out --int8."
        )
    feeds = [dict(zip(served.inputs, arrays)) for arrays in calibration]
    examples = (lambda: iter(feeds)) if feeds else None
    optimizations = [tf.lite.Optimize.DEFAULT]
    path.write_bytes(
        _converted(served, optimizations=optimizations, representative_dataset=examples)
    )


def open_tflite(served: Served, path: Path, devices: Devices) -> Network:
    """Load a model with LiteRT, on the CPU."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=devices.threads)
    runner = interpreter.get_signature_runner()

    def network(*arrays: Array) -> dict[str, Array]:
        return runner(**dict(zip(served.inputs, arrays)))

    return network


def _converted(served: Served, **options: Any) -> bytes:
    graph = copy.deepcopy(served.graph)
    for node in graph.node:
        if node.op == "EnsureShape":  # It only checks, and TFLite lacks it.
            node.op = "Identity"
            del node.attr["shape"]

    def convert(folder: str) -> bytes:
        with eager_thread(0):
            converter = tf.lite.TFLiteConverter.from_saved_model(folder)
            for name, value in options.items():
                setattr(converter, name, value)
            return converter.convert()

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as thread:
        write_saved_model(dataclasses.replace(served, graph=graph), Path(scratch, "model"))
        try:
            return thread.submit(convert, f"{scratch}/model").result()
        except Exception as error:  # The converter's own kind has no public name.
            if type(error).__name__ != "ConverterError":
                raise
            log.debug("%s", error)
            found = re.findall(r"'tf\.(\w+)'", str(error))
            ops = sorted(set(found)) or [str(error).splitlines()[0][:200]]
            raise InputError(
                f"--format tflite cannot express these ops of the model: {', '.join(ops)}. Use "
                "--format saved-model, or leave them out of serve()."
            ) from error
