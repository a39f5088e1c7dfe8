"""The three trainers, which differ in where variables live and how gradients are summed."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
import tensorpack
from tensorpack.graph_builder.training import DataParallelBuilder, SyncMultiGPUReplicatedBuilder
from tensorpack.tfutils.tower import TrainTowerContext

from launcher.compat.tensorflow_internals import move_op
from launcher.config.trainer import TrainerSettings
from launcher.distributed.collectives import ONE_A_HOST, Group, all_reduce
from launcher.distributed.devices import Devices
from launcher.engine.graph.step import TowerGraph, copies_of_written
from launcher.engine.trainers.base import ResumableTrainer


class SimpleTrainer(ResumableTrainer, tensorpack.SimpleTrainer):
    """Runs one tower, with the variables on its device. Alone, it has nothing to reduce."""

    def variable_devices(self) -> list[str]:
        return self.tower_devices

    def build_towers(self, build_tower: Callable[[], TowerGraph]) -> list[TowerGraph]:
        with tf.device(self.tower_devices[0]), TrainTowerContext(""):
            return [build_tower()]

    def reduce(self, towers: list[TowerGraph]) -> list[list[tf.Tensor]]:
        (built,) = towers
        with tf.device(built.device):  # each host of a cluster may run one such tower
            return [all_reduce(built.tensors_to_reduce, built.tower.group)]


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


class ParameterServerTrainer(ResumableTrainer, tensorpack.SyncMultiGPUTrainerParameterServer):
    """Has a host's towers share its CPU's variables. It sums there, and then between the hosts."""

    def variable_devices(self) -> list[str]:
        return [self.cpu]

    def variable_scope(self) -> contextlib.AbstractContextManager[Any]:
        root = tfv1.get_variable_scope()
        return tfv1.variable_scope(root, custom_getter=self._on_cpu, auxiliary_name_scope=False)

    def build_towers(self, build_tower: Callable[[], TowerGraph]) -> list[TowerGraph]:
        has_own_variables = [False for _ in self.devices]
        towers = DataParallelBuilder.call_for_each_tower(
            self.devices, build_tower, self.tower_devices, has_own_variables
        )
        self._move_lookups_to_variables()
        return towers

    def reduce(self, towers: list[TowerGraph]) -> list[list[tf.Tensor]]:
        hosts = Group(self.hosts.count, ONE_A_HOST, towers[0].tower.group.instance_keys)
        with tf.device(self.cpu):
            by_tensor = zip(*(built.tensors_to_reduce for built in towers))
            return [all_reduce([tf.add_n(list(parts)) for parts in by_tensor], hosts)]

    def _on_cpu(self, getter: Callable[..., tf.Variable], *args: Any, **kwargs: Any) -> tf.Variable:
        with tf.device(self.cpu):
            return getter(*args, **kwargs)

    def _move_lookups_to_variables(self) -> None:
        """Move to the CPU the ops that must be with a variable, such as an embedding's lookup."""
        pinned = {variable.op.name for variable in tfv1.global_variables()}
        for op in tfv1.get_default_graph().get_operations():
            partners = {group.decode().removeprefix("loc:@") for group in op.colocation_groups()}
            if op.type.startswith("ResourceGather") or partners & pinned:
                pinned.add(op.name)
                move_op(op, self.cpu)


TRAINERS: dict[str, type[ResumableTrainer]] = {
    "simple": SimpleTrainer,
    "replicated": ReplicatedTrainer,
    "parameter-server": ParameterServerTrainer,
}


class TrainerChoice(NamedTuple):
    name: str
    devices: str  # in words, for the run's header

    @property
    def trainer_class(self) -> type[ResumableTrainer]:
        return TRAINERS[self.name]


def choose_trainer(settings: TrainerSettings, devices: Devices, hosts: int) -> TrainerChoice:
    """Return the trainer that trainer.type names or, for auto, the one that suits the devices."""
    count = len(devices.names)
    found = f"{count} GPU{'s' if count > 1 else ''}"
    if devices.gpus and devices.available_gpus > count:
        found = f"{count} of {devices.available_gpus} GPUs"
    if not devices.gpus:
        found = f"{count} CPU devices" if count > 1 else "the CPU"
        found += f" with {devices.threads} thread{'s' if devices.threads > 1 else ''}"
        if devices.available_gpus:
            found += f" (0 of {devices.available_gpus} GPUs)"
    if hosts > 1:
        found += f" on each of {hosts} hosts"
    usual = "simple" if count * hosts == 1 else "replicated"
    return TrainerChoice(usual if settings.type == "auto" else settings.type, found)
