"""What each export format is given, and what it gives back."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.core.arrays import Array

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
