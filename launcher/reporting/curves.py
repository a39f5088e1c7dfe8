"""The points of a run's curves, thinned to what a small plot can show."""

import collections
import math
from typing import NamedTuple

from launcher.checkpoint.bucket import reading
from launcher.checkpoint.history import HistoryReader
from launcher.reporting.summary import Summary

MOST_POINTS = 400
_NOT_CURVES = {"epoch_num", "global_step", "train_seconds", "evaluation_seconds"}


class Point(NamedTuple):
    step: int
    value: float


Curves = dict[str, list[Point]]


def epoch_curves(summary: Summary) -> Curves:
    """Give a curve for each statistic in stats.json."""
    curves: Curves = collections.defaultdict(list)
    for row in summary.rows:
        for name, value in row.items():
            if value is not None and name not in _NOT_CURVES:
                curves[name].append(Point(row["global_step"], value))
    return {name: thinned(points) for name, points in curves.items()}


def step_curves(summary: Summary) -> Curves:
    """Give the finite points of each curve that trainer.log_every_steps has recorded."""

    def read(opened: reading.Opened) -> Curves:
        curves: Curves = collections.defaultdict(list)
        for entry in HistoryReader(opened.path).entries():
            for name, value in entry.get("values", {}).items():
                if math.isfinite(value):
                    curves[name].append(Point(entry["step"], value))
        return {name: thinned(points) for name, points in curves.items()}

    return reading.read(summary.path, read)


def thinned(points: list[Point]) -> list[Point]:
    """Keep both ends, and the lowest and the highest point of each stretch, so no spike is lost."""
    if len(points) <= MOST_POINTS:
        return points
    length = math.ceil(len(points) / (MOST_POINTS // 2 - 1))
    kept = {points[0], points[-1]}
    for start in range(0, len(points), length):
        by_value = sorted(points[start : start + length], key=lambda point: point.value)
        kept |= {by_value[0], by_value[-1]}
    return sorted(kept)
