"""Padded graphs: python -m launcher run examples/graph_network.py:Reach

Nodes pass messages along the edges of a random graph, to tell whether its two marked nodes are at
most three edges apart.
"""

import numpy as np
import tensorflow as tf

import launcher
from launcher import layers

HOPS, WIDTH = 3, 32


class Graphs(launcher.Examples):
    def __init__(self, first: int, count: int) -> None:
        self.first, self.count = first, count

    def __len__(self) -> int:
        return self.count

    def load(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        fixed = np.random.default_rng(self.first + index)  # an example is the same in every pass
        size = fixed.integers(6, 21)
        upper = np.triu(fixed.random((size, size)) < 2 / size, 1)
        edges = (upper | upper.T).astype(np.float32)
        # Each node has a 1, which padding lacks, and the first two have a mark each.
        nodes = np.column_stack([np.ones(size), np.eye(size)[:, :2]])
        is_near = np.linalg.matrix_power(edges + np.eye(size), HOPS)[0, 1] > 0
        return {"nodes": nodes, "edges": edges, "near": is_near}


class Reach(launcher.Experiment):
    defaults = {"model": {"learning_rate": 0.003}, "trainer": {"batch_size": 64, "max_epochs": 8}}

    def inputs(self) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec([None, None, 3], tf.float32, "nodes"),
            tf.TensorSpec([None, None, None], tf.float32, "edges"),
            tf.TensorSpec([None], tf.float32, "near"),
        ]

    def dataflow(self, training: bool) -> Graphs:
        return Graphs(0, 20_000) if training else Graphs(20_000, 500)

    def build_graph(self, nodes: tf.Tensor, edges: tf.Tensor, near: tf.Tensor) -> tf.Tensor:
        x, is_node = layers.dense("embed", nodes, WIDTH), nodes[..., :1]
        for hop in range(HOPS):
            x += tf.nn.relu(layers.dense(f"hop{hop}", tf.concat([x, edges @ x], -1), WIDTH))
        pooled = tf.reduce_max(tf.nn.relu(layers.dense("read", x, WIDTH)) * is_node, axis=1)
        logit = layers.dense("out", pooled, 1)[:, 0]

        loss = tf.nn.sigmoid_cross_entropy_with_logits(near, logit)
        right = tf.cast(tf.equal(logit > 0, near > 0), tf.float32)
        launcher.current_tower().report(probability=tf.sigmoid(logit), loss=loss, accuracy=right)
        return tf.reduce_mean(loss)

    def metrics(self) -> list[launcher.Mean]:
        return [launcher.Mean("accuracy", "loss")]
