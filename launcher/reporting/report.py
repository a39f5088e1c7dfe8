"""Renders one HTML page about one or more runs. The page has no scripts, and fetches nothing.

All HTML is built with MarkupSafe's `Markup`, whose `format` and `join` escape every plain string.
"""

import base64
import collections
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from launcher.checkpoint.bucket import reading
from launcher.checkpoint.contents import own_pictures
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.history import HistoryReader
from launcher.checkpoint.names import PICTURES
from launcher.checkpoint.records import Start
from launcher.checkpoint.stubs import fetched
from launcher.reporting.summary import Summary, as_text, differing_keys

MOST_POINTS = 400
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999933")
_DASHES = ("-", "--", "-.")
_TIME_COLOURS = {"computing": "#0072b2", "waiting for input": "#d55e00", "evaluating": "#009e73"}
_ABOUT_CURVES = (
    "The x axis is the step. A dotted line marks where the run of its colour resumed. A curve of "
    f"more than {MOST_POINTS} points shows the lowest and the highest of each stretch."
)
_HEAD = Markup("""\
<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Runs</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1240px; margin: 2em auto;
  padding: 0 1em }
h2 { border-bottom: 1px solid #ddd; margin-top: 1.6em }
table { border-collapse: collapse }
th, td { text-align: left; padding: .25em 1.2em .25em 0; border-bottom: 1px solid #eee;
  overflow-wrap: anywhere }
figure { display: inline-block; vertical-align: top; margin: 0 12px 12px 0; max-width: 100% }
img { max-width: 100% }
figcaption { font-weight: 600; overflow-wrap: anywhere }
.picture { image-rendering: pixelated; max-height: 600px }
.key { display: inline-block; width: 1.6em; margin-right: .4em; vertical-align: middle;
  border-top: 3px solid }
.bar { display: flex; width: 320px; height: 1em }
.wide { overflow-x: auto }
</style>
<h1>Runs</h1>""")
PAGE_START = str(_HEAD).partition("<style>")[0]  # by which an earlier report is known
_FIGURE = Markup(
    "<figure><figcaption>{caption}</figcaption>"
    '<img class="{css_class}" alt="" src="data:image/{kind};base64,{data}"></figure>'
)
_LABEL = Markup('<span class="key" style="border-color:{};border-top-style:{}"></span>{}')

_NOT_CURVES = {"epoch_num", "global_step", "train_seconds", "evaluation_seconds"}


class CurvePoint(NamedTuple):
    step: int
    value: float


Curves = dict[str, list[CurvePoint]]


def render_report(summaries: Sequence[Summary]) -> str:
    """Return the HTML page that compares the runs in `summaries`."""
    labels = [_label(summary, index) for index, summary in enumerate(summaries)]
    parts = [_HEAD, _overview(summaries, labels)]
    if forks := [[label, _lineage(run)] for run, label in zip(summaries, labels) if run.lineage]:
        parts += [_tag("h2", "Lineage"), _table(["run", "forked from"], forks)]
    keys = differing_keys(summaries)
    if keys:
        rows = ([key, *(summary.config.get(key) for summary in summaries)] for key in keys)
        parts += [_tag("h2", "Where the configs differ"), _table(["key", *labels], rows)]
    by_epoch, by_step = (list(map(read, summaries)) for read in (epoch_curves, step_curves))
    parts += [_tag("h2", "Curves"), _tag("p", _ABOUT_CURVES), *_plots(summaries, by_epoch)]
    if any(by_step):
        parts += [_tag("h2", "Step curves"), *_plots(summaries, by_step)]
    parts += [_tag("h2", "Where the time went"), _time_table(summaries, labels)]
    images = [
        figure for summary, label in zip(summaries, labels) for figure in _images(summary, label)
    ]
    if images:
        parts += [_tag("h2", "Images"), *images]
    return Markup("\n").join([*parts, Markup("</html>\n")])


def _tag(name: str, *children: Any) -> Markup:
    return Markup("<{0}>{1}</{0}>").format(name, Markup().join(map(as_text, children)))


def _table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> Markup:
    lines = [_tag("tr", *(_tag("th", cell) for cell in header))]
    lines += [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return Markup('<div class="wide">{}</div>').format(_tag("table", *lines))


def _figure(caption: str, kind: str, content: bytes, css_class: str = "") -> Markup:
    data = base64.b64encode(content).decode()
    return _FIGURE.format(caption=caption, css_class=css_class, kind=kind, data=data)


def _line_style(index: int) -> tuple[str, str]:
    """Return the colour and the matplotlib dashes of the run at `index`."""
    return _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]


def _label(summary: Summary, index: int) -> Markup:
    """Return the run's path after a sample of its line, which serves as the curves' legend."""
    colour, dashes = _line_style(index)
    return _LABEL.format(colour, "solid" if dashes == "-" else "dashed", summary.path)


def _overview(summaries: Sequence[Summary], labels: list[Markup]) -> Markup:
    rows = []
    for summary, label in zip(summaries, labels):
        record = summary.record()
        state = f"{summary.state} ({summary.reason})" if summary.reason else summary.state
        progress = f"{record['epochs']}/{record['max_epochs']}"
        best = record["best_metric"], record["best_value"]
        rows.append([label, record["experiment"], state, progress, len(_restarts(summary)), *best])
    return _table(["run", "experiment", "state", "epochs", "restarts", "metric", "best"], rows)


def _lineage(summary: Summary) -> str:
    links = (f"{link.run} at step {link.global_step:,}" for link in summary.lineage[::-1])
    return ", which was forked from ".join(links)


def _restarts(summary: Summary) -> list[Start]:
    """Return the starts that resumed the run: all but its first and the first of each fork."""
    starts = summary.starts[1:]
    for link in summary.lineage:
        if at_fork := [start for start in starts if start.global_step == link.global_step]:
            starts.remove(at_fork[0])
    return starts


def _plots(summaries: Sequence[Summary], curves: Sequence[Curves]) -> list[Markup]:
    """Plot each statistic: validation first, then the loss, and per-class ones last."""
    names = sorted(
        {name for of_a_run in curves for name in of_a_run},
        key=lambda name: ("/" in name, not name.startswith("validation_"), name != "loss", name),
    )
    return [_plot(name, summaries, curves) for name in names]


def _plot(name: str, summaries: Sequence[Summary], curves: Sequence[Curves]) -> Markup:
    """Plot one statistic of all runs."""
    figure = Figure(figsize=(3.1, 2.0), layout="constrained")
    axes = figure.subplots()
    for index, (summary, of_the_run) in enumerate(zip(summaries, curves)):
        if not (points := of_the_run.get(name)):
            continue
        colour, dashes = _line_style(index)
        marker = "." if len(points) < 40 else ""
        axes.plot(*zip(*points), color=colour, linestyle=dashes, marker=marker, linewidth=1.2)
        for step in sorted({restart.global_step for restart in _restarts(summary)}):
            axes.axvline(step, color=colour, linestyle=":", linewidth=0.9, gid="restart")
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.tick_params(labelsize=7)
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "launcher", "svg.fonttype": "none"}):
        figure.savefig(file, format="svg", metadata={"Date": None})
    return _figure(name, "svg+xml", file.getvalue())


def _time_table(summaries: Sequence[Summary], labels: list[Markup]) -> Markup:
    rows = []
    for summary, label in zip(summaries, labels):
        timed = [row for row in summary.rows if "train_seconds" in row]
        waiting = sum(row["train_seconds"] * row["input_wait_share"] for row in timed)
        computing = sum(row["train_seconds"] for row in timed) - waiting
        evaluating = sum(row["evaluation_seconds"] for row in timed)
        seconds = (computing, waiting, evaluating)
        segments = Markup().join(
            Markup('<span style="flex:{:.3f};background:{}"></span>').format(100 * part, colour)
            for part, colour in zip(seconds, _TIME_COLOURS.values())
        )
        bar = Markup('<div class="bar">{}</div>').format(segments)
        rows.append([label, *(f"{part:,.1f} s" for part in seconds), bar])
    titles = [
        Markup('<span style="color:{}">{}</span>').format(colour, name)
        for name, colour in _TIME_COLOURS.items()
    ]
    return _table(["run", *titles, ""], rows)


def _images(summary: Summary, label: Markup) -> Iterator[Markup]:
    """Yield each of the run's pictures as of its best epoch, or else the newest one."""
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

    for name, (epoch, content) in sorted(reading.read(summary.path, read).items()):
        note = " (best)" if epoch == best else ""
        caption = Markup("{}: {}, epoch {}{}").format(label, name, epoch, note)
        yield _figure(caption, "png", content, "picture")


def epoch_curves(summary: Summary) -> Curves:
    """Return a curve for each statistic in stats.json."""
    curves: Curves = collections.defaultdict(list)
    for row in summary.rows:
        for name, value in row.items():
            if value is not None and name not in _NOT_CURVES:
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


def thinned(points: list[CurvePoint]) -> list[CurvePoint]:
    """Keep both ends, and the lowest and the highest point of each stretch, so no spike is lost."""
    if len(points) <= MOST_POINTS:
        return points
    length = math.ceil(len(points) / (MOST_POINTS // 2 - 1))
    kept = {points[0], points[-1]}
    for start in range(0, len(points), length):
        by_value = sorted(points[start : start + length], key=lambda point: point.value)
        kept |= {by_value[0], by_value[-1]}
    return sorted(kept)
