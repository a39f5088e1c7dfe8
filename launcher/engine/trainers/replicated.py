"""The trainer that keeps a copy of the variables on every device."""

from collections.abc import Callable, Sequence

import tensorflow as tf
import tensorpack
from tensorpack.graph_builder.training import DataParallelBuilder, SyncMultiGPUReplicatedBuilder

from launcher.distributed.collectives import all_reduce
from launcher.engine.graph.replicas import copies_of_written
from launcher.engine.graph.step import TowerGraph
from launcher.engine.trainers.base import ResumableTrainer


class ReplicatedTrainer(ResumableTrainer, tensorpack.SyncMultiGPUTrainerReplicated):
    """Gives each tower its own variables and optimiser, and all the same all-reduced gradient."""

    _copy_to_replicas: tf.Operation | None = None
    _copy_after_callbacks: Sequence[tf.Operation] = ()

    def setup_callbacks(self, callbacks: list, monitors: list) -> None:
        """Also find the variables that the callbacks' ops assign to, in the saved copy alone."""
        graph = tf.compat.v1.get_default_graph()
        before = graph.version
        super().setup_callbacks(callbacks, monitors)
        self._copy_after_callbacks = copies_of_written(graph.get_operations()[before:])

    def run_step(self) -> None:
        if self._copy_after_callbacks:
            self.sess.run(self._copy_after_callbacks)
        super().run_step()

    def variable_devices(self) -> list[str]:
        return self.tower_devices

    def build_towers(self, build_tower: Callable[[], TowerGraph]) -> list[TowerGraph]:
        has_own_variables = [index > 0 for index in self.devices]
        return DataParallelBuilder.call_for_each_tower(
            self.devices, build_tower, self.tower_devices, has_own_variables
        )

    def reduce(self, towers: list[TowerGraph]) -> list[list[tf.Tensor]]:
        sums = []
        for built in towers:
            with tf.device(built.device):
                sums.append(all_reduce(built.tensors_to_reduce, built.tower.group))
        return sums

    def sync_replicas(self) -> None:
        if len(self.tower_devices) > 1:
            if self._copy_to_replicas is None:
                self._copy_to_replicas = SyncMultiGPUReplicatedBuilder.get_post_init_ops()
            self.sess.run(self._copy_to_replicas)
