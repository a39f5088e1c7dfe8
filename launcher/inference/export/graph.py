"""The graph that each export format is given, with the weights as constants."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack.tfutils.tower import PredictTowerContext

from launcher.compat.tensorflow_internals import fold_batch_norms
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.dataflows.datasets.wnids import english_names
from launcher.inference.trained import Trained
from launcher.models import registry
from launcher.models.base.box_experiment import BoxExperiment
from launcher.models.base.image_experiment import ImageExperiment
from launcher.models.base.predictor import TowerFunction, constant_weights, refuse_stray_variables
from launcher.models.base.tower import Tower

Network = Callable[..., dict[str, Array]]  # takes an array for each input
Calibration = Sequence[Sequence[Array]]  # batches of one example, with an array for each input


@dataclasses.dataclass(frozen=True)
class Served:
    """A graph to export, with the names of its input and output ops and its JSON description."""

    graph: tfv1.GraphDef
    inputs: list[str]
    outputs: list[str]
    description: dict[str, Any]

    @property
    def has_learned_ranges(self) -> bool:
        """Whether the graph marks the ranges of quantisation-aware training."""
        return any(node.op.startswith("FakeQuant") for node in self.graph.node)

    @property
    def has_layer_norm(self) -> bool:
        """Whether activations are divided by their own spread, which no fixed 8-bit range holds."""
        varying, normalised = set(self.inputs), set[str]()
        for node in self.graph.node:  # in the order of their making
            sources = {name.partition(":")[0] for name in node.input}
            if sources & varying:
                varying.add(node.name)
                if node.op == "Rsqrt" or sources & normalised:
                    normalised.add(node.name)
        # A last step, such as scaling an embedding to length 1, feeds no layer and does no harm.
        return any("MatMul" in node.op for node in self.graph.node if node.name in normalised)


def write_saved_model(served: Served, path: Path) -> None:
    """Write a SavedModel with the signature serving_default."""
    with (
        tf.Graph().as_default() as graph,
        tfv1.Session(config=tfv1.ConfigProto(device_count={"GPU": 0})) as session,
    ):
        tf.import_graph_def(served.graph, name="")
        inputs = {name: graph.get_tensor_by_name(f"{name}:0") for name in served.inputs}
        outputs = {name: graph.get_tensor_by_name(f"{name}:0") for name in served.outputs}
        tfv1.saved_model.simple_save(session, str(path), inputs, outputs)


def serving_graph(
    trained: Trained, specs: Sequence[tf.TensorSpec], function: TowerFunction
) -> Served:
    """Build `function` on inputs of these `specs`, and describe the result."""
    model, seed = trained.model, trained.model.config.trainer.seed
    takes_pixels = specs[0].dtype == tf.uint8 and specs[0].shape.rank == 4
    if takes_pixels and specs[0].shape[-1] is None:
        raise InputError(
            f"{trained.name}: the last dimension of its input is unknown. Set model.image_shape."
        )
    with tf.Graph().as_default() as graph:
        tfv1.set_random_seed(seed)
        inputs = [tfv1.placeholder(s.dtype, [None, *s.shape[1:]], s.name) for s in specs]
        with PredictTowerContext("model"), constant_weights(trained.pretrained.values):
            ids = tf.range(tf.shape(inputs[0], tf.int64)[0])
            is_fast = model.config.trainer.fast_cpu_kernels
            with Tower(seed, example_ids=ids, fast_cpu_kernels=is_fast).active():
                results = function(*inputs)
        refuse_stray_variables()
        outputs = {name: tf.identity(tensor, name) for name, tensor in results.items()}
    input_names = [tensor.op.name for tensor in inputs]
    names = [tensor.op.name for tensor in outputs.values()]
    description: dict[str, Any] = {
        "experiment": registry.short_name(trained.name),
        "inputs": {tensor.op.name: _describe_tensor(tensor) for tensor in inputs},
        "outputs": {tensor.op.name: _describe_tensor(tensor) for tensor in outputs.values()},
        "output_order": names,
        "class_names": english_names(model.class_names),
    }
    for name in model.output_meanings.keys() & description["outputs"].keys():
        description["outputs"][name]["meaning"] = model.output_meanings[name]
    if isinstance(model, BoxExperiment):
        description |= model.export_facts()
    if takes_pixels:
        description["pixels"] = (
            "[batch, height, width, channels] of 0 to 255, grey or RGB. null is any size."
        )
    if takes_pixels and isinstance(model, ImageExperiment | BoxExperiment):
        description["preparation"] = model.crop().description()
    compact = _compact(_with_filled_tables(graph), [*input_names, *names])
    return Served(compact, input_names, names, description)


def _with_filled_tables(graph: tf.Graph) -> tfv1.GraphDef:
    """Make each lookup wait for its table's initialiser, which no one would run in an export."""
    definition, waits = graph.as_graph_def(), {}
    for fill in graph.get_collection(tfv1.GraphKeys.TABLE_INITIALIZERS):
        for reader in fill.inputs[0].consumers() if fill.inputs else ():
            if reader is not fill:
                waits[reader.name] = f"^{fill.name}"
    for node in definition.node:
        if node.name in waits:
            node.input.append(waits[node.name])
    return definition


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
