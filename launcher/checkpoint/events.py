"""The bytes of TensorBoard's event files."""

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from launcher.compat.startup import start_tensorflow
from launcher.core.errors import Failure


def header(after_step: int) -> bytes:
    """Give the start of a file that holds the steps after `after_step`.

    It tells a TensorBoard that is watching to drop what it has of those steps.
    """
    start_tensorflow()
    import tensorflow.compat.v1 as tfv1

    restart = tfv1.SessionLog(status=tfv1.SessionLog.START)
    events = [
        tfv1.Event(wall_time=time.time(), file_version="brain.Event:2"),
        tfv1.Event(wall_time=time.time(), step=after_step + 1, session_log=restart),
    ]
    return records(event.SerializeToString() for event in events)


def records(events: Iterable[bytes]) -> bytes:
    """Give serialised events with the lengths and checksums that they have in a file."""
    start_tensorflow()
    import tensorflow as tf

    try:
        with tempfile.NamedTemporaryFile() as file:  # TensorFlow writes records only to a path
            with tf.io.TFRecordWriter(file.name) as writer:
                for event in events:
                    writer.write(event)
            return Path(file.name).read_bytes()
    except (OSError, tf.errors.OpError) as error:
        raise Failure(
            f"Cannot write in {tempfile.gettempdir()} ({error}). Free some space, and start again."
        ) from error
