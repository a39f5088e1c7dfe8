"""The monitor that fills stats.json, TensorBoard's events and images/."""

import re
import time
from typing import Any

import tensorflow.compat.v1 as tfv1

from launcher.callbacks.base import Monitor
from launcher.checkpoint.history import RunHistory
from launcher.checkpoint.names import STEP_CURVE, picture_path
from launcher.checkpoint.records import HistoryPosition


class History(Monitor):
    """Gathers what callbacks log, and hands it to `sink` after each step and each epoch.

    As a monitor it runs after all of them, and then closes the epoch's row. Pictures appear with
    the next checkpoint.
    """

    state_name = "history"

    def __init__(self, sink: RunHistory) -> None:
        self._sink, self.rows = sink, sink.rows
        self._row: dict[str, Any] = {}
        self._pictures: set[str] = set()  # their names, which tell them from a user's
        self._events: list[bytes] = []
        self._files: dict[str, bytes] = {}

    def get_state(self) -> Any:
        self._hand_over_events()
        position = self._sink.position()
        return position.replace(open_row=self._row, pictures=sorted(self._pictures)).stored()

    def set_state(self, state: Any) -> None:
        position = HistoryPosition.model_validate(state)
        self._row, self._pictures = dict(position.open_row), set(position.pictures)

    def add_step_values(self, values: dict[str, float]) -> None:
        """Add the last step's point to each step curve. These stay out of stats.json."""
        self._sink.add_values(self.global_step, values)
        summary = tfv1.Summary()
        for name, value in values.items():
            summary.value.add(tag=STEP_CURVE + name, simple_value=value)
        self.process_summary(summary)

    def process_scalar(self, name: str, value: float) -> None:
        self._row[name] = value if isinstance(value, int) else float(value)

    def process_summary(self, summary: tfv1.Summary) -> None:
        self.process_event(
            tfv1.Event(wall_time=time.time(), step=self.global_step, summary=summary)
        )
        for value in summary.value:
            if value.HasField("image"):
                name = re.sub(r"[^\w.-]+", "-", value.tag)
                self._pictures.add(name)
                self._files[picture_path(self.epoch_num, name)] = value.image.encoded_image_string

    def process_event(self, event: tfv1.Event) -> None:
        self._events.append(event.SerializeToString())

    def take_files(self) -> dict[str, bytes]:
        files, self._files = self._files, {}
        return files

    def _trigger_step(self) -> None:
        self._hand_over_events()

    def _trigger_epoch(self) -> None:
        position = {"epoch_num": self.epoch_num, "global_step": self.global_step}
        self._sink.add_row(position | self._row)
        self._row = {}
        self._hand_over_events()

    def _hand_over_events(self) -> None:
        if self._events:
            self._sink.add_events(self.global_step, self._events)
            self._events = []
