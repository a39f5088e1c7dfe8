"""Summing tensors over towers and hosts, with TensorFlow's collective ops."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

ALL_TOWERS, ONE_A_HOST, HOST_EXCHANGE = 1, 2, 3  # the keys of the groups
BUCKET_BYTES = 25 << 20

_NCCL_DTYPES = (tf.float16, tf.float32, tf.float64)


@dataclasses.dataclass
class Group:
    """One member's view of the devices that sum together."""

    size: int = 1
    key: int = ALL_TOWERS
    # Every member must draw the same instance key for the same sum.
    instance_keys: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))
    on_gpus: bool = False
    _last: tf.Tensor | None = None

    def sum(self, tensor: tf.Tensor, instance_key: tf.Tensor | int) -> tf.Tensor:
        """Return the sum of all members' `tensor`. It has no gradient.

        NCCL hangs unless all members start their sums in the same order, so each waits for the one
        that was built before it. A sum inside a cond or a loop cannot, and does without NCCL.
        """
        is_ordered = not tf.compat.v1.get_default_graph().building_function
        uses_nccl = self.on_gpus and is_ordered and tensor.dtype in _NCCL_DTYPES
        before = [self._last] if is_ordered and self._last is not None else []
        size, key, instance_key = map(tf.convert_to_tensor, (self.size, self.key, instance_key))
        # The op gets no timeout, which would leave a thread asleep for that long after each run.
        with tf.control_dependencies(before):
            total = tf.raw_ops.CollectiveReduceV2(
                input=tensor,
                group_size=size,
                group_key=key,
                instance_key=instance_key,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                communication_hint="nccl" if uses_nccl else "ring",
            )
        if is_ordered:
            self._last = total
        return total


def all_reduce(tensors: Sequence[tf.Tensor], group: Group) -> list[tf.Tensor]:
    """Return the sum over `group` of each of the float32 `tensors`.

    They travel in packed buckets. A bucket leaves as soon as it is full, during the backward pass.
    """
    sums = list(tensors)
    if group.size == 1:
        return sums
    for bucket in buckets(tensors):
        packed = tf.concat([tf.reshape(tensors[index], [-1]) for index in bucket], axis=0)
        total = group.sum(packed, next(group.instance_keys))
        pieces = tf.split(total, [tensors[index].shape.num_elements() for index in bucket])
        for index, piece in zip(bucket, pieces):
            sums[index] = tf.reshape(piece, tensors[index].shape)
    return sums


def buckets(tensors: Sequence[tf.Tensor]) -> list[list[int]]:
    """Group the indices of `tensors`, last first, as the backward pass finishes them."""
    groups: list[list[int]] = [[]]
    size = 0
    for index in reversed(range(len(tensors))):
        if size >= BUCKET_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(index)
        size += 4 * tensors[index].shape.num_elements()
    return groups
