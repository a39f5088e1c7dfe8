"""TensorFlow's checkpoint files, to and from arrays."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from launcher.compat.startup import start_tensorflow
from launcher.core.arrays import Array, Weights

INDEX, DATA = ".index", ".data-00000-of-00001"
CHECKPOINT_PART = re.compile(r"\.(index|meta|state\.json|data-[0-9]{5}-of-[0-9]{5})$")


class Damaged(Exception):
    """A checkpoint is missing, or is not what was written."""


def write_bundle(prefix: Path, arrays: Weights) -> None:
    """Write `arrays` as a TensorFlow checkpoint. Raises OSError if it cannot be written whole."""
    start_tensorflow()
    import tensorflow as tf

    names = sorted(arrays)
    save = _saver(tuple((name, arrays[name].dtype.str) for name in names))
    try:
        save(bytes(prefix), *(arrays[name] for name in names))
    except tf.errors.OpError as error:
        reason = re.search(r"; ([A-Z][^;\n]*)", error.message)
        raise OSError(reason[1] if reason else error.message) from error


def read_bundle(prefix: Path) -> dict[str, Array]:
    """Give every numeric variable of a checkpoint. Raises `Damaged` if a checksum is wrong."""
    start_tensorflow()
    import tensorflow as tf

    try:
        with _without_glob_characters(prefix) as safe:
            reader = tf.compat.v1.train.NewCheckpointReader(str(safe))
            names = [
                name
                for name, dtype in reader.get_variable_to_dtype_map().items()
                if dtype != tf.string
            ]
            return {name: np.asarray(reader.get_tensor(name)) for name in sorted(names)}
    except (tf.errors.OpError, OSError, ValueError, RuntimeError, IndexError) as error:
        raise Damaged(str(error).splitlines()[0][:200]) from error


def checkpoint_file(prefix: Path, suffix: str) -> Path:
    """Give the path of one of the files of the checkpoint at `prefix`."""
    return prefix.with_name(prefix.name + suffix)


@functools.lru_cache(maxsize=1)
def _saver(variables: tuple[tuple[str, str], ...]) -> Any:
    import tensorflow as tf

    tfv1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        prefix = tfv1.placeholder(tf.string, [])
        values = [tfv1.placeholder(np.dtype(dtype)) for _, dtype in variables]
        names = [name for name, _ in variables]
        save = tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
        )
    # -1 runs it in the calling thread, where it cannot hold up the training step's ops.
    config = tfv1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
    return tfv1.Session(graph=graph, config=config).make_callable(save, [prefix, *values])


@contextlib.contextmanager
def _without_glob_characters(prefix: Path) -> Iterator[Path]:
    """Yield a plain path to the checkpoint, since TensorFlow's reader takes paths for patterns."""
    if re.fullmatch(r"[\w ./+=,-]+", str(prefix), re.ASCII):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in prefix.parent.iterdir():
            if file.name.startswith((prefix.name + INDEX, prefix.name + ".data-")):
                Path(folder, "bundle" + file.name.removeprefix(prefix.name)).symlink_to(
                    file.absolute()
                )
        yield Path(folder, "bundle")
