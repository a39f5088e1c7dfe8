"""All that the launcher knows about earlier releases.

Each function turns what a release stored into today's form, and leaves today's form as it is. They
run on every read and write nothing. The next start that trains commits the result.

Format 1 is that of release 0.1.0, and format 2 that of 0.2.0. A run that 0.1.0 began keeps the key
`from_0_1_0` in its manifest, because its old checkpoints do not say what they were trained under.
"""

import ast
import contextlib
import json
import re
import struct
from collections.abc import Callable, Collection, Iterable
from typing import Any

from launcher.checkpoint.records import FORMAT, CheckpointState, Manifest, Status
from launcher.config.trees import Tree, merge
from launcher.core.arrays import Weights, digest, weights_digest
from launcher.core.console import log
from launcher.core.variables import UPSTREAM, evaluation_weights, is_model_variable, with_prefix

_BEGUN_BY_0_1_0 = "from_0_1_0"
_PROVENANCE_KEYS = ("class_names", "upstream", "source", "best")
# Format 1 has an event file for each commit, named by the step and the finished epochs.
_COMMIT_EVENTS = re.compile(r"events\.out\.tfevents\.([0-9]{12})\.([0-9]{6})")
_FIRST_WALL_TIME = struct.Struct("<13xd")  # after a record's header and the field's tag
# Format 1 recorded a change only as this sentence.
_CHANGED_KEY = re.compile(
    r"(dataset|model|trainer(?=\.(?:seed|batch_size):))\.(\w+): was (.*), is now .*"
)
_DATA_NOTICE = (
    "Release {} began this run. It read some data by other rules, so the same files may now "
    "give other examples."
)
# The keys that split data as releases up to 0.2.0 did, which had none of them.
_OLD_SPLITS = {"watch_test": True, "prevent_leaks": False, "missing_labels": []}
# A section is compared whole, so one that lacked these would count as changed.
_NEW_VIT_KEYS = {"antialias": False, "registers": 0}
_NUMBER = re.compile(r"_[0-9]+")
_OLD_SCORE_THRESHOLD = 0.4
_OLD_NETWORK = "hf:timm/resnet18.a1_in1k"  # of fid, and of the perceptual loss
_GONE = ("reader_version", "mosaic")  # of `dataset`
_OLD_DEFAULTS = {"trainer": {"checkpoint_every_seconds": 600, "sync_batch_norm": False}}


def upgrade_manifest(stored: dict[str, Any], config: Tree) -> Manifest:
    """Return the manifest of a run, given its stored manifest.json and config.json."""
    manifest = dict(stored)
    if stored["launcher_format"] == 1:
        manifest["run_id"] = digest(json.dumps(stored["starts"][:1]))
        manifest[_BEGUN_BY_0_1_0] = {key: stored[key] for key in _PROVENANCE_KEYS} | {
            "config": config,
            "validation": stored["data"]["val"],
            "starts": len(stored["starts"]),
        }
    if stored["launcher_format"] < FORMAT:
        kept = merge(_OLD_DEFAULTS, _kept_keys(config))
        if "score_threshold" in config.get("model", {}):
            kept = merge(kept, {"model": {"score_threshold": _OLD_SCORE_THRESHOLD}})
        manifest["implied"] = merge(kept, upgrade_config_file(stored["implied"]))
        manifest["call_base_init"] = not manifest.get(_BEGUN_BY_0_1_0)
        manifest["upstream"] = upgrade_model(stored)["upstream"]
        if fork := stored.get("fork"):
            manifest["fork"] = fork | {"config": upgrade_config(fork["config"])}
    if config.get("dataset", {}).get("mosaic"):  # Its examples can no longer be made.
        train = f"{stored['data']['train']} (with dataset.mosaic, which is gone)"
        manifest["data"] = stored["data"] | {"train": train}
    if _lacks_a_record(config):
        manifest["implied"] = merge(
            manifest["implied"], {"dataset": _OLD_SPLITS} | _old_networks(config)
        )
    return Manifest.model_validate(manifest | {"launcher_format": FORMAT})


def upgrade_config(stored: Tree) -> Tree:
    """Return a complete stored config without keys that are gone, and with those that it lacks."""
    config = _as_first_read(stored)
    if isinstance(vit := config.get("model", {}).get("vit"), dict) and "patch_size" in vit:
        config = merge(config, {"model": {"vit": _NEW_VIT_KEYS | vit}})
    if not _lacks_a_record(stored):
        return config
    return merge(config, {"dataset": _OLD_SPLITS} | _old_networks(stored))


def upgrade_config_file(given: Tree) -> Tree:
    """Return a config that the user gives, which may be the config.json of an older run.

    A new run that starts from such a file gets today's splits.
    """
    dataset = given.get("dataset")
    is_stored = isinstance(dataset, dict) and "reader_version" in dataset
    return merge(_as_first_read(given), _old_networks(given)) if is_stored else given


def upgrade_model(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored `ModelRecord` with its config, and those of its frozen models, upgraded."""
    upstream = {role: upgrade_model(inner) for role, inner in stored["upstream"].items()}
    return stored | {"config": upgrade_config(stored.get("config", {})), "upstream": upstream}


def upgrade_state(
    stored: dict[str, Any], arrays: Weights, manifest: Manifest, read: Callable[[str], bytes]
) -> CheckpointState:
    """Return a checkpoint's state. `read` returns a file of the run, or raises OSError."""
    made_under = stored["made_under"]
    if "config" not in made_under:
        made_under = _provenance_in_format_1(stored, arrays, manifest, read) | made_under
        if optimizer := made_under.get("optimizer"):
            made_under = merge(made_under, {"config": {"trainer": {"optimizer": optimizer}}})
    config = made_under["config"]
    if _lacks_a_record(config) and config["dataset"].get("path"):
        release = "0.1.0" if _has_first_reader(config) else "0.2.0"
        made_under = made_under | {"data_notice": _DATA_NOTICE.format(release)}
    return CheckpointState.model_validate(stored | {"made_under": upgrade_model(made_under)})


def upgrade_status(status: Status, manifest: dict[str, Any]) -> Status:
    """Return the status of a run with this stored manifest. Only format 1 lists no pictures."""
    if status.pictures is None and manifest.get("launcher_format") != 1:
        return status.replace(pictures=[])
    return status


def commit_events(names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Return the step and the finished epochs of each event file that holds a single commit."""
    matches = filter(None, map(_COMMIT_EVENTS.fullmatch, names))
    return {match[0]: (int(match[1]), int(match[2])) for match in matches}


def upgrade_custom_rates(manifest: Manifest, config: Tree, default: float) -> Tree:
    """Return the config of a model with a custom optimiser, with each rate explicit or null.

    Release 0.1.0 stored the class's `default` rate as if the user had set it. With a constant
    schedule, that rate meant null: the optimiser kept its own. A schedule started from it.
    """
    trainer, rate = config["trainer"], config["model"]["learning_rate"]
    if not getattr(manifest, _BEGUN_BY_0_1_0, None) or rate not in (None, default):
        return config

    def explicit(phase: Tree) -> float | None:
        given = phase.get("learning_rate") or default
        schedule = phase.get("schedule") or trainer["schedule"]
        is_constant = schedule["type"] == "constant" and not schedule["warmup"]
        return None if given == default and is_constant else given

    phases = [phase | {"learning_rate": explicit(phase)} for phase in trainer["phases"]]
    model = {"learning_rate": None if phases else explicit({})}
    return merge(config, {"model": model, "trainer": {"phases": phases}})


def upgrade_numbered_names(arrays: Weights, names: Collection[str]) -> Weights:
    """Return a checkpoint's arrays under the `names` that today's graph has for them.

    Up to release 0.2.0, TensorFlow numbered a variable whose name was taken: b in a layer called b
    became b/b_1. The names of its slots and its average hold that number too.
    """
    missing, stray = set(names) - set(arrays), set(arrays) - set(names)
    found = {
        old: new
        for old in sorted(stray)
        for number in _NUMBER.finditer(old)
        if (new := old[: number.start()] + old[number.end() :]) in missing
    }
    # A number elsewhere is that of a layer, which the user has renamed.
    own = list(filter(is_model_variable, found))
    if not own or any(old.rpartition("_")[0] != found[old] for old in own):
        return arrays
    return {found.get(name, name): array for name, array in arrays.items()}


def warn_of_get_optimizer(manifest: Manifest) -> None:
    """Call this for a model that overrides `get_optimizer`, which release 0.1.0 ignored."""
    if getattr(manifest, _BEGUN_BY_0_1_0, None):
        log.warning("Release 0.1.0 began this run without get_optimizer(), which is now used.")


def _lacks_a_record(config: Tree) -> bool:
    """Return whether a complete config is of a release whose runs did not list their examples."""
    dataset = config.get("dataset", {})
    return "train_val_split" in dataset and "prevent_leaks" not in dataset


def _old_networks(config: Tree) -> Tree:
    """Return the keys that keep the network of such a run's perceptual loss and of its fid."""
    model = config.get("model", {})
    kept = {"perceptual_backbone": model.get("perceptual_weight"), "fid_backbone": model.get("fid")}
    networks = {key: model.get(key) or _OLD_NETWORK for key, is_used in kept.items() if is_used}
    if not kept["perceptual_backbone"] and model.get("perceptual_backbone") == _OLD_NETWORK:
        networks["perceptual_backbone"] = None
    return {"model": networks} if networks else {}


def _as_first_read(stored: Tree) -> Tree:
    config = merge(stored, _kept_keys(stored))
    if "dataset" in config:
        config["dataset"] = {k: v for k, v in config["dataset"].items() if k not in _GONE}
    return config


def _has_first_reader(config: Tree) -> bool:
    """Return whether release 0.1.0 read the data, or 0.2.0 did by its rules."""
    dataset = config.get("dataset", {})
    version = dataset.get("reader_version", 2 if "format" in dataset or not dataset else 1)
    return str(getattr(version, "text", version)) == "1"


def _kept_keys(config: Tree) -> Tree:
    """Return the keys that make today's code read a run's data as its first reader did."""
    if not _has_first_reader(config):
        return {}
    dataset, model = config["dataset"], config.get("model", {})
    kept = {key: dataset[key] for key in ("bit_depth",) if dataset.get(key)}
    if "mask_orientation" in dataset:
        kept["mask_values"] = "index"
    if "white_is_foreground" in dataset:  # which only `segmentation` has
        kept["first_label"] = dataset.get("first_label") or 0
        kept["use_ignore_label"] = dataset.get("use_ignore_label", False)
    shapes = {key: model[key] for key in ("image_shape", "num_labels") if model.get(key)}
    return {"dataset": kept, "model": shapes}


def _provenance_in_format_1(
    state: dict[str, Any], arrays: Weights, manifest: Manifest, read: Callable[[str], bytes]
) -> dict[str, Any]:
    """Return what a checkpoint was trained under, by undoing the changes of later starts.

    A start may evaluate the step that it resumes from, and save it again. So the time of the
    checkpoint's event file says whether it came before or after a start at its own step.
    """
    facts = dict(getattr(manifest, _BEGUN_BY_0_1_0))
    step, epochs, saved_at = state["cursor"]["global_step"], state["cursor"]["epochs"], 0.0
    with contextlib.suppress(OSError, struct.error):
        events = read(f"events.out.tfevents.{step:012d}.{epochs:06d}")
        saved_at = _FIRST_WALL_TIME.unpack_from(events)[0]
    for start in reversed(manifest.starts[: facts.pop("starts")]):
        for change in start.changes if (start.global_step, start.time) > (step, saved_at) else ():
            facts = _undone(facts, change)
    facts["dependencies"] = {
        role: weights_digest(evaluation_weights(with_prefix(arrays, f"{UPSTREAM}{role}/")))
        for role in facts["upstream"]
        if role != "teacher"
    }
    return facts


def _undone(facts: dict[str, Any], change: str) -> dict[str, Any]:
    if change.startswith("the code of "):
        return facts | {"source": "unknown"}
    if not (match := _CHANGED_KEY.fullmatch(change)):
        return facts
    section, key, value = match.groups()
    with contextlib.suppress(ValueError, SyntaxError):  # text was written without quotes
        value = ast.literal_eval(value)
    return merge(facts, {"config": {section: {key: value}}})
