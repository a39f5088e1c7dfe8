"""What a checkpoint was trained under.

After --allow-changes, that is not what manifest.json and config.json say.
"""

import ast
import contextlib
import re
from typing import Any

from launcher.config.trees import Tree, merge

MADE_UNDER = "made_under"  # the key of these facts in a checkpoint's state
# In the manifest: the facts of the checkpoints that release 0.1.0 wrote, which hold few.
FROM_0_1_0 = "from_0_1_0"

_OF_THE_MANIFEST = ("class_names", "upstream", "source", "source_files", "best", "dependencies")
_DECIDING_A_SCORE = ("validation", "source", "best", "dependencies")
_CHANGED_KEY = re.compile(
    r"(dataset|model|trainer(?=\.(?:seed|batch_size):))\.(\w+): was (.*), is now .*"
)


def current_facts(manifest: dict[str, Any], config: Tree) -> dict[str, Any]:
    """Give the facts of a checkpoint that is saved under this manifest and config."""
    facts = {
        "config": config,
        "optimizer": config["trainer"]["optimizer"],
        "validation": manifest["data"]["val"],
    }
    return facts | {name: manifest.get(name) for name in _OF_THE_MANIFEST}


def facts_of(
    state: dict[str, Any], manifest: dict[str, Any], config: Tree, saved_at: float = 0.0
) -> dict[str, Any]:
    """Give the facts of the checkpoint with `state`, in a run with this manifest and config.

    A start may evaluate, and save again, the step that it resumes from. For a checkpoint of release
    0.1.0, the time `saved_at` tells whether it came before or after such a start.
    """
    own, step = state.get(MADE_UNDER, {}), state["cursor"]["global_step"]
    if "config" in own:
        return own
    facts = left_by_0_1_0(manifest, config) or current_facts(manifest, config)
    for start in reversed(manifest["starts"][: facts.get("starts", 0)]):
        if (start["global_step"], start["time"]) > (step, saved_at):
            for change in start["changes"]:
                facts = _undone(facts, change)
    return facts | own


def left_by_0_1_0(manifest: dict[str, Any], config: Tree) -> dict[str, Any] | None:
    """Give the facts, and the number of starts, with which release 0.1.0 left a run.

    None if it did not begin the run.
    """
    if FROM_0_1_0 in manifest or not manifest:
        return manifest.get(FROM_0_1_0)
    return current_facts(manifest, config) | {"starts": len(manifest["starts"])}


def begun_by_0_1_0(manifest: dict[str, Any]) -> float:
    """Give the time at which release 0.1.0 began the run, or 0. Such a run keeps its rules."""
    return manifest["starts"][0]["time"] if manifest and manifest.get(FROM_0_1_0, True) else 0.0


def scores_still_count(state: dict[str, Any], manifest: dict[str, Any], config: Tree) -> bool:
    """Tell whether a checkpoint's scores mean the same as those that the run would give now.

    They need the same data and code, and the same value of each key that evaluation may read.
    """
    then, now = facts_of(state, manifest, config), current_facts(manifest, config)
    harmless = {
        "model.learning_rate",
        *manifest.get("free", ()),
        *manifest.get("training_only", ()),
    }
    return (
        all(then[name] == now[name] for name in _DECIDING_A_SCORE)
        and (then.get("source_files") or {}).items() <= (now["source_files"] or {}).items()
        and all(
            config[section].get(key, value) == value or f"{section}.{key}" in harmless
            for section in ("dataset", "model")
            for key, value in then["config"].get(section, {}).items()
        )
    )


def config_for_use(facts: dict[str, Any], manifest: dict[str, Any], config: Tree) -> Tree:
    """Give a checkpoint's own config, with the run's present data path and limits on memory."""
    used = facts["config"]
    for section, _, key in (name.partition(".") for name in manifest.get("free", [])):
        if key in config[section]:
            used = merge(used, {section: {key: config[section][key]}})
    return used


def _undone(facts: dict[str, Any], change: str) -> dict[str, Any]:
    """Give the facts before a change, from the line that release 0.1.0 wrote for it."""
    if change.startswith("the code of "):
        return facts | {"source": "unknown"}
    if not (match := _CHANGED_KEY.fullmatch(change)):
        return facts
    section, key, value = match.groups()
    with contextlib.suppress(ValueError, SyntaxError):  # text was written without quotes
        value = ast.literal_eval(value)
    return merge(facts, {"config": {section: {key: value}}})
