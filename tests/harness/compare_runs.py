"""Whether two run folders hold the same result, bit for bit. It reads them without the launcher."""

import json
from pathlib import Path

import tensorflow as tf

TIMINGS = ("_seconds", "_per_second", "input_wait_share", "_memory_mb", "gpu_utilization")


def differences(first: Path, second: Path) -> list[str]:
    """Name what differs, timings aside, in the newest and best checkpoints and stats.json."""
    names = [_checkpoints(run) for run in (first, second)]
    if names[0] != names[1]:
        return [f"the checkpoints are {names[0]} and {names[1]}"]
    is_one_line = len({(run / "config.json").read_text() for run in (first, second)}) == 1
    found = []
    for name in names[0]:
        ours, theirs = _contents(first / name), _contents(second / name)
        found += [f"{name}: {key}" for key in ours | theirs if ours.get(key) != theirs.get(key)]
        ours, theirs = (_state(run / name, is_one_line) for run in (first, second))
        found += [
            f"{name}.state.json: {key}" for key in ours | theirs if ours.get(key) != theirs.get(key)
        ]
    if results(first) != results(second):
        found.append("stats.json")
    return found


def sweep_differences(first: Path, second: Path) -> list[str]:
    """Name what differs in two sweeps' decisions, rankings and trials."""
    ours, theirs = (
        sorted(path.parent.name for path in root.glob("*/manifest.json"))
        for root in (first, second)
    )
    if not ours or ours != theirs:
        return [f"the trials are {ours} and {theirs}"]
    files = ("decisions.json", "ranking.csv")
    found = [name for name in files if (first / name).read_text() != (second / name).read_text()]
    return found + [f"{x}: {what}" for x in ours for what in differences(first / x, second / x)]


def results(run: Path) -> list[dict]:
    rows = json.loads((run / "stats.json").read_text())
    return [_without_timings(row) for row in rows]


def _checkpoints(run: Path) -> list[str]:
    newest = max(int(path.stem.removeprefix("model-")) for path in run.glob("model-*.index"))
    bests = [
        path.stem for kind in ("min", "max") for path in run.glob(f"{kind}-validation_*.index")
    ]
    return [f"model-{newest}", *sorted(bests)]


def _state(prefix: Path, with_config: bool) -> dict:
    """Return all else that a checkpoint holds, less what follows the clock."""
    state = json.loads(prefix.with_name(f"{prefix.name}.state.json").read_text())["state"]
    history = state["history"]
    del history["checksum"], history["ends"]  # of rows and files that hold timings
    history["open_row"] = _without_timings(history["open_row"])
    for clock in ("seconds", "waited"):
        state["epoch_figures"].pop(clock, None)
    if not with_config:
        del state["made_under"]["config"]
    return state


def _without_timings(row: dict) -> dict:
    return {key: row[key] for key in row if not key.endswith(TIMINGS)}


def _contents(prefix: Path) -> dict:
    reader = tf.train.load_checkpoint(str(prefix))
    arrays = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}
