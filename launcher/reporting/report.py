"""What the report shows of each experiment's runs. report.html lays it out, and report.js acts.

The page is one file that fetches nothing. Jinja escapes all of the users' text.
"""

import base64
import collections
import hashlib
import io
import math
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from PIL import Image
from plotly.offline import get_plotlyjs

from launcher.checkpoint.bucket import reading
from launcher.checkpoint.contents import own_pictures
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.history import HistoryReader
from launcher.checkpoint.names import PICTURES
from launcher.checkpoint.records import Row, interval_in
from launcher.checkpoint.stubs import fetched
from launcher.reporting.summary import Summary, as_text, differing_keys

MOST_POINTS = 400  # of a curve
# These limits keep a page of 100 runs or 1,000 classes under 10 MB, half of which is Plotly.
_LEAST_POINTS, _POINTS_A_PAGE = 20, 100_000
_PICTURE_BYTES_A_PAGE, _LARGEST_PNG = 1_600_000, 150_000
_RUNS_WITH_CLASSES = 3

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999933")
_DASHES = ("solid", "dashed", "dotted")
_NOT_CURVES = {"epoch_num", "global_step", "train_seconds", "evaluation_seconds"}
_VALIDATION = "validation_"

_FILES = resources.files(__package__)
_TEMPLATE = (_FILES / "report.html").read_text("utf-8")
PAGE_START = _TEMPLATE.partition("; script-src")[0]  # by which an earlier report is known


class CurvePoint(NamedTuple):
    step: int
    value: float


Curves = dict[str, list[CurvePoint]]


class Picture(NamedTuple):
    caption: str
    url: str  # of its data


def render_report(summaries: Sequence[Summary]) -> str:
    """Return the HTML page that compares the runs in `summaries`."""
    groups: dict[tuple[str, str | None], list[Summary]] = collections.defaultdict(list)
    for summary in summaries:
        groups[summary.record()["experiment"], _metric(summary)].append(summary)
    sections = [_section(*key, runs, share=1 / len(groups)) for key, runs in groups.items()]
    scripts = [get_plotlyjs(), (_FILES / "report.js").read_text("utf-8")]
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()) for text in scripts)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = as_text
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_TEMPLATE).render(
        sections=sections, scripts=scripts, digests=[digest.decode() for digest in digests]
    )


def _metric(summary: Summary) -> str | None:
    metric = summary.manifest.best.metric if summary.manifest else None
    return metric and _VALIDATION + metric.removeprefix(_VALIDATION)


def _section(
    experiment: str, metric: str | None, summaries: list[Summary], share: float
) -> dict[str, Any]:
    """Describe runs that can be compared, the best first. They get `share` of the page's size."""
    is_max = any(run.manifest and run.manifest.best.mode == "max" for run in summaries)

    def rank(run: Summary) -> float:
        return (-1 if is_max else 1) * run.status.best.value if run.status.best else math.inf

    ranked, keys = sorted(summaries, key=rank), differing_keys(summaries)
    runs = [_run(summary, number, keys) for number, summary in enumerate(ranked)]
    by_epoch, by_step = (list(map(read, ranked)) for read in (epoch_curves, step_curves))
    lengths = [len(points) for curves in by_epoch + by_step for points in curves.values()]
    most, budget = MOST_POINTS, share * _POINTS_A_PAGE
    while most > _LEAST_POINTS and sum(min(length, most) for length in lengths) > budget:
        most = max(most * 3 // 4, _LEAST_POINTS)
    scored = [run for run in runs if run["best_value"] is not None]
    classes = ((str(summary.path), *_classes(summary)) for summary in ranked[:_RUNS_WITH_CLASSES])
    pictures, undrawn = _pictures(ranked, share * _PICTURE_BYTES_A_PAGE)
    return {
        "experiment": experiment,
        "metric": metric,
        "is_max": is_max,
        "varied": keys,
        "runs": runs,
        "by_epoch": _charts(by_epoch, metric, most),
        "by_step": _charts(by_step, metric, most),
        "most_points": most,
        "swept": keys if len(scored) > 2 else [],
        "classes": [table for table in classes if table[-1]],
        "pictures": pictures,
        "undrawn": undrawn,
    }


def _run(summary: Summary, number: int, keys: Sequence[str]) -> dict[str, Any]:
    record, timed = summary.record(), [row for row in summary.rows if "train_seconds" in row]
    waiting = sum(row["train_seconds"] * row["input_wait_share"] for row in timed)
    computing = sum(row["train_seconds"] for row in timed) - waiting
    links = (f"{link.run} at step {link.global_step:,}" for link in summary.lineage[::-1])
    return record | {
        "colour": _COLOURS[number % len(_COLOURS)],
        "dash": _DASHES[number // len(_COLOURS) % len(_DASHES)],
        "interval": interval_in(_best_row(summary), record["best_metric"] or ""),
        "restarts": _restarts(summary),
        "lineage": ", which was forked from ".join(links),
        "config": [summary.config.get(key) for key in keys],
        "seconds": [computing, waiting, sum(row["evaluation_seconds"] for row in timed)],
    }


def _best_row(summary: Summary) -> Row:
    """Return the row of the best epoch, or else the last one that was evaluated."""
    best = summary.status.best
    rows = (row for row in summary.rows[::-1] if any(map(_is_validation, row)))
    return next((row for row in rows if not best or row["epoch_num"] == best.epoch_num), {})


def _is_validation(stat: str) -> bool:
    return stat.startswith(_VALIDATION)


def _restarts(summary: Summary) -> list[int]:
    """Return the steps at which the run resumed: all starts but its own and each fork's first."""
    steps = [start.global_step for start in summary.starts[1:]]
    for link in summary.lineage:
        if link.global_step in steps:
            steps.remove(link.global_step)
    return steps


def _charts(curves: Sequence[Curves], metric: str | None, most: int) -> dict[str, list]:
    """Return each run's steps and values by statistic: the metric, validation, loss, the rest."""
    names = sorted(
        {name for own in curves for name in own},
        key=lambda name: (name != metric, not _is_validation(name), name != "loss", name),
    )

    def columns(points: list[CurvePoint]) -> list[list]:
        kept = thinned(points, most)
        return [[step for step, _ in kept], [float(f"{value:.5g}") for _, value in kept]]

    return {name: [columns(own.get(name, [])) for own in curves] for name in names}


def _classes(summary: Summary) -> tuple[int | None, list[str], dict[str, dict[str, float]]]:
    """Return the best epoch, the figures that it has by class, and each class's values."""
    row = _best_row(summary)
    table: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for stat, value in row.items():
        figure, _, name = stat.removeprefix(_VALIDATION).partition("/")
        if name and _is_validation(stat):
            table[name][figure] = value
    figures = dict.fromkeys(figure for values in table.values() for figure in values)
    return row.get("epoch_num"), list(figures), table


def _pictures(ranked: Sequence[Summary], budget: float) -> tuple[dict[int, list[Picture]], int]:
    """Return the pictures of the best runs by rank, and the number of runs that had no room."""
    found: dict[int, list[Picture]] = {}
    for number, summary in enumerate(ranked):
        own = list(_pictures_of(summary))
        budget -= sum(len(picture.url) for picture in own) * 3 / 4
        if budget < 0 and found:
            return found, len(ranked) - number
        found |= {number: own} if own else {}
    return found, 0


def _pictures_of(summary: Summary) -> Iterator[Picture]:
    """Yield each of the run's pictures as of its best epoch, or else the newest; mistakes first."""
    best = summary.status.best and summary.status.best.epoch_num

    def read(opened: reading.Opened) -> dict[str, tuple[int, bytes]]:
        matches = sorted(
            own_pictures(RunFolder(opened.path)),
            key=lambda match: (int(match[1]) == best, int(match[1])),
        )
        latest = {match[2]: match for match in matches}
        return {
            name: (int(match[1]), fetched(opened.path / PICTURES / match[0]).read_bytes())
            for name, match in latest.items()
        }

    files = reading.read(summary.path, read)
    for name in sorted(files, key=lambda name: (name != "mistakes", name)):
        epoch, content = files[name]
        yield Picture(f"{name}, epoch {epoch}{' (best)' if epoch == best else ''}", _url(content))


def _url(png: bytes) -> str:
    """Return a picture as a data URL. A large one, such as a sheet of photos, becomes a JPEG."""
    kind, file = "png", io.BytesIO()
    if len(png) > _LARGEST_PNG:
        try:
            Image.open(io.BytesIO(png)).convert("RGB").save(file, kind := "jpeg", quality=80)
        except (OSError, Image.DecompressionBombError):  # A browser shows what it can of it.
            kind = "png"
    content = png if kind == "png" else file.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def epoch_curves(summary: Summary) -> Curves:
    """Return a curve for each statistic in stats.json, but for classes and intervals' ends."""
    curves: Curves = collections.defaultdict(list)
    for row in summary.rows:
        for name, value in row.items():
            whole, _, ending = name.rpartition("_")
            is_extra = "/" in name or (ending in ("low", "high") and whole in row)
            is_curve = name not in _NOT_CURVES and not (is_extra and _is_validation(name))
            if is_curve and value is not None and math.isfinite(value):
                curves[name].append(CurvePoint(row["global_step"], value))
    return {name: thinned(points) for name, points in curves.items()}


def step_curves(summary: Summary) -> Curves:
    """Return the finite points of each curve that trainer.log_every_steps has recorded."""

    def read(opened: reading.Opened) -> Curves:
        curves: Curves = collections.defaultdict(list)
        for entry in HistoryReader(opened.path).entries():
            for name, value in entry.get("values", {}).items():
                if math.isfinite(value):
                    curves[name].append(CurvePoint(entry["step"], value))
        return {name: thinned(points) for name, points in curves.items()}

    return reading.read(summary.path, read)


def thinned(points: list[CurvePoint], most: int = MOST_POINTS) -> list[CurvePoint]:
    """Keep both ends, and the lowest and the highest point of each stretch, so no spike is lost."""
    if len(points) <= most:
        return points
    length = math.ceil(len(points) / (most // 2 - 1))
    kept = {points[0], points[-1]}
    for start in range(0, len(points), length):
        by_value = sorted(points[start : start + length], key=lambda point: point.value)
        kept |= {by_value[0], by_value[-1]}
    return sorted(kept)
