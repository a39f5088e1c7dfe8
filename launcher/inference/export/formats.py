"""Writing a graph in each export format, and opening it again as another program would."""

import copy
import dataclasses
import json
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.compat.tensorflow_internals import eager_thread
from launcher.core.arrays import Array
from launcher.core.console import log, quiet_root_logger
from launcher.core.errors import InputError
from launcher.core.extras import require_extra
from launcher.distributed.devices import Devices
from launcher.inference.export.graph import Calibration, Network, Served, write_saved_model
from launcher.models.layers.detection import SUPPRESSION

_OPSET = 17
_KEEPING_VALUES = ("Transpose", "Reshape", "Pad", "MaxPool")
_QUANTIZED = ["Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "MaxPool"]


def write_tflite(served: Served, path: Path) -> None:
    """Write the float32 model."""
    path.write_bytes(_as_tflite(served))


def write_tflite_int8(served: Served, path: Path, calibration: Calibration) -> None:
    """Write the model in 8 bits. Without examples, activations get their ranges as it runs."""
    feeds = [dict(zip(served.inputs, arrays)) for arrays in calibration]
    examples = (lambda: iter(feeds)) if feeds else None
    optimizations = [tf.lite.Optimize.DEFAULT]
    has_boxes = any(f"/{SUPPRESSION}/" in node.name for node in served.graph.node)
    convert = _with_boxes_in_float if has_boxes and examples else None
    path.write_bytes(
        _as_tflite(served, convert, optimizations=optimizations, representative_dataset=examples)
    )


def _with_boxes_in_float(converter: Any) -> bytes:
    """Quantise all but the decoding of boxes, by removing the ranges that calibration gave it.

    The debugger is the public way to those ranges. Its lists of ops to leave out miss some.
    """
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT, TensorType

    debugger = tf.lite.experimental.QuantizationDebugger(converter=converter)
    model = ModelT.InitFromPackedBuf(debugger.calibrated_model)
    main, *loops = model.subgraphs
    decoded, of_network = set[int](), set[int]()
    for op in main.operators:
        names = b"".join(main.tensors[at].name for at in op.outputs)
        if SUPPRESSION.encode() in names or decoded.intersection(op.inputs):
            decoded.update(op.outputs)
        else:
            of_network.update(op.inputs, op.outputs)
    in_float = [tensor for at, tensor in enumerate(main.tensors) if at not in of_network]
    for tensor in in_float + [tensor for loop in loops for tensor in loop.tensors]:
        if tensor.type == TensorType.FLOAT32:
            tensor.quantization = None
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    debugger.calibrated_model = bytes(builder.Output())
    return debugger.get_nondebug_quantized_model()


def open_tflite(served: Served, path: Path, devices: Devices) -> Network:
    """Load a model with LiteRT, on the CPU."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=devices.threads)
    runner = interpreter.get_signature_runner()

    def network(*arrays: Array) -> dict[str, Array]:
        return runner(**dict(zip(served.inputs, arrays)))

    return network


def _as_tflite(
    served: Served, finish: Callable[[Any], bytes] | None = None, **options: Any
) -> bytes:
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
            return finish(converter) if finish else converter.convert()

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


def write_onnx(served: Served, path: Path) -> None:
    """Write the float32 model."""
    path.write_bytes(_as_onnx(served).SerializeToString())


@quiet_root_logger()
def write_onnx_int8(served: Served, path: Path, calibration: Calibration) -> None:
    """Write the model in 8 bits. Without examples, activations get their ranges as it runs."""
    import onnx
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        feeds = (dict(zip(served.inputs, arrays)) for arrays in calibration)

        def get_next(self) -> dict[str, Array] | None:
            return next(self.feeds, None)

    model = _as_onnx(served)
    learned = _take_ranges(model) if served.has_learned_ranges else {}
    extra: dict[str, Any] = {"WeightSymmetric": True}
    # With signed weights, ONNX Runtime's sums saturate on x86 CPUs without VNNI.
    options = {"per_channel": True, "weight_type": q.QuantType.QUInt8, "extra_options": extra}
    with tempfile.TemporaryDirectory() as scratch:
        plain, fused = Path(scratch, "plain.onnx"), Path(scratch, "fused.onnx")
        plain.write_bytes(model.SerializeToString())
        q.quant_pre_process(plain, fused, skip_symbolic_shape=True)
        if not calibration:
            q.quantize_dynamic(fused, path, ["MatMul"], **options)
            return
        graph = onnx.load(fused).graph
        kept = {name for node in graph.node for name in node.output}
        ranges = {name: learned[name] for name in learned if name in kept}
        extra["TensorQuantOverrides"] = ranges | _kernel_levels(graph)
        options |= {"op_types_to_quantize": _QUANTIZED, "activation_type": q.QuantType.QUInt8}
        in_float = [node.name for node in graph.node if f"/{SUPPRESSION}/" in node.name]
        options |= {"nodes_to_exclude": in_float}
        q.quantize_static(fused, path, Reader(), **options)


def open_onnx(served: Served, path: Path, devices: Devices) -> Network:
    """Load a model with ONNX Runtime, on the CPU."""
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


def _as_onnx(served: Served) -> Any:
    import onnx
    import tf2onnx

    model, _ = tf2onnx.convert.from_graph_def(
        _without_erfc(served.graph),
        input_names=[f"{name}:0" for name in served.inputs],
        output_names=[f"{name}:0" for name in served.outputs],
        opset=_OPSET,
        tensors_to_rename={f"{name}:0": name for name in (*served.inputs, *served.outputs)},
    )
    # The converter leaves what it cannot convert as it is, and only logs that.
    nodes = model.graph.node
    if unknown := {node.op_type for node in nodes if not onnx.defs.has(node.op_type, node.domain)}:
        raise InputError(
            f"--format onnx cannot express these ops of the model: {', '.join(sorted(unknown))}. "
            "Use --format saved-model, or leave them out of serve()."
        )
    _pad_inside_pools(model.graph)
    model.metadata_props.add(key="description", value=json.dumps(served.description))
    return model


def _pad_inside_pools(graph: Any) -> None:
    """Have a MaxPool pad for itself, where that saves a copy and changes no value.

    Its padding is ignored and a Pad's is zeros, which is the same after a ReLU.
    """
    from onnx.helper import make_attribute
    from onnx.numpy_helper import to_array

    makers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for pool in [node for node in graph.node if node.op_type == "MaxPool"]:
        pad = makers.get(pool.input[0])
        if not (pad and pad.op_type == "Pad" and len(pad.input) == 2 and not pad.attribute):
            continue
        relu, amounts = makers.get(pad.input[0]), constants.get(pad.input[1])
        options = {option.name: list(option.ints) for option in pool.attribute}
        if (
            (relu and relu.op_type == "Relu")
            and (amounts and to_array(amounts).tolist() == [0, 0, 1, 1] * 2)
            and options == {"kernel_shape": [3, 3], "strides": [2, 2]}
        ):
            pool.input[0] = pad.input[0]
            pool.attribute.append(make_attribute("pads", [1] * 4))
            if not any(pad.output[0] in node.input for node in graph.node):
                graph.node.remove(pad)
            if not any(amounts.name in node.input for node in graph.node):
                graph.initializer.remove(amounts)  # ONNX Runtime would warn of it.


def _without_erfc(graph: tfv1.GraphDef) -> tfv1.GraphDef:
    """Write erfc, which TensorFlow's GELU uses and ONNX lacks, as 1 - erf."""
    if all(node.op != "Erfc" for node in graph.node):
        return graph
    graph = copy.deepcopy(graph)
    for node in [node for node in graph.node if node.op == "Erfc"]:
        dtype = node.attr["T"]
        erf = graph.node.add(name=f"{node.name}/erf", op="Erf", input=node.input, attr={"T": dtype})
        value = tfv1.AttrValue(tensor=tfv1.make_tensor_proto(1.0, dtype.type))
        one = graph.node.add(
            name=f"{node.name}/one", op="Const", attr={"dtype": dtype, "value": value}
        )
        node.op, node.input[:] = "Sub", [one.name, erf.name]
    return graph


def _kernel_levels(graph: Any) -> dict[str, list[dict[str, Any]]]:
    """Return each kernel's scales as in training: a channel's largest weight is level 127.

    ONNX Runtime's own choice puts it at 127.5.
    """
    from onnx.numpy_helper import to_array

    constants = {tensor.name: tensor for tensor in graph.initializer}
    levels = {}
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in constants:
            kernel = to_array(constants[node.input[1]])
            is_transposed = any(found.name == "transB" and found.i for found in node.attribute)
            axis = 0 if node.op_type == "Conv" or is_transposed else kernel.ndim - 1
            largest = np.abs(np.moveaxis(kernel, axis, 0)).reshape(kernel.shape[axis], -1).max(1)
            levels[node.input[1]] = [
                {"axis": axis, "scale": np.array(scale), "zero_point": np.array(128, np.uint8)}
                for scale in np.where(largest > 0, largest / 127, 1)
            ]
    return levels


def _take_ranges(model: Any) -> dict[str, list[dict[str, Array]]]:
    """Remove the node pairs that mark learned ranges. Return their scales and zeros, by tensor."""
    from onnx.helper import make_node
    from onnx.numpy_helper import to_array

    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    ranges = {}
    sources: dict[str, str] = {}
    for node in list(graph.node):
        node.input[:] = [sources.get(name, name) for name in node.input]
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            tensor, scale, zero = node.input
            ranges[tensor] = [
                {"scale": to_array(constants[scale]), "zero_point": to_array(constants[zero])}
            ]
            sources[node.output[0]] = tensor
            graph.node.remove(node)
        elif node.op_type in _KEEPING_VALUES and node.input[0] in ranges:
            ranges[node.output[0]] = ranges[node.input[0]]
    for name in (output.name for output in graph.output if output.name in sources):
        graph.node.append(make_node("Identity", [sources[name]], [name]))
    return ranges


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
    for module in FORMATS[kind].modules if kind in FORMATS else ():
        require_extra(kind, module, f"--format {kind}")
