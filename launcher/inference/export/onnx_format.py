"""ONNX, in float32 or in 8 bits with QuantizeLinear and DequantizeLinear nodes."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tfv1

from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.distributed.devices import Devices
from launcher.inference.export.graph import Calibration, Network, Served

_OPSET = 17
_KEEPING_VALUES = ("Transpose", "Reshape", "Pad", "MaxPool")
_QUANTIZED = ["Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "MaxPool"]


def write_onnx(served: Served, path: Path) -> None:
    """Write the float32 model."""
    path.write_bytes(_converted(served).SerializeToString())


def write_onnx_int8(served: Served, path: Path, calibration: Calibration) -> None:
    """Write the model in 8 bits. Without examples, activations get their ranges as it runs."""
    import onnx
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        feeds = (dict(zip(served.inputs, arrays)) for arrays in calibration)

        def get_next(self) -> dict[str, Array] | None:
            return next(self.feeds, None)

    model = _converted(served)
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


def _converted(served: Served) -> Any:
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
    model.metadata_props.add(key="description", value=json.dumps(served.description))
    return model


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
