"""Finding and reading weights: a run, a checkpoint, a file of weights, or hf:OWNER/NAME."""

import contextlib
import dataclasses
import json
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from launcher.checkpoint import migrations
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.checkpoints import (
    CHECKPOINT_PART,
    INDEX,
    STATE,
    Checkpoints,
    Damaged,
    checkpoint_file,
    read_bundle,
    read_stored,
)
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.names import HUB_FILES, WEIGHTS_FILES
from launcher.checkpoint.records import Best, ModelRecord, Snapshot
from launcher.checkpoint.stubs import fetched
from launcher.config.trees import merge
from launcher.core import limits
from launcher.core.arrays import Array, Weights
from launcher.core.console import log
from launcher.core.environment import place_of
from launcher.core.errors import InputError
from launcher.core.files import read_text
from launcher.core.variables import GLOBAL_STEP, UPSTREAM, evaluation_weights, with_prefix
from launcher.dataflows.datasets.record import DataRecord
from launcher.dataflows.formats.arrays import read_npz
from launcher.dataflows.formats.state_dict import read_state_dict
from launcher.models.base.context import Pretrained

ABOUT = "launcher/about"  # in an exported .npz: the config, as the bytes of JSON

_TRIES = 3
# In stock tensorpack's files.
_OPTIMISER_SLOT = re.compile(r"/(Momentum|Adam(_1)?|RMSProp(_1)?)$|beta[12]_power$")


ConfigCheck = Callable[[str, dict[str, Any]], None]


def load_weights(
    source: str | Path, check: ConfigCheck | None = None, takes_pth: bool = False
) -> Pretrained:
    """Read the weights at `source`, with what came with them. Raises `InputError` if it cannot.

    `check` gets the name and the config.json of weights on the Hub, before they are downloaded.
    With `takes_pth`, a state dict of PyTorch is read too, as data.
    """
    if str(source).startswith("hf:"):
        return _from_safetensors(_download(str(source)[3:], check), str(source))
    return reading.read(
        place_of(source, "--load"),
        lambda opened: _renamed(_from_path(opened.path, takes_pth), opened.renamed),
    )


def assemble(name: str, arrays: Weights, record: ModelRecord) -> Pretrained:
    """Return the model in a checkpoint's arrays, with the frozen models inside it."""
    upstream = {
        role: assemble(f"the {role} in {name}", with_prefix(arrays, f"{UPSTREAM}{role}/"), inner)
        for role, inner in record.upstream.items()
    }
    weights = evaluation_weights(arrays)
    return Pretrained(
        name,
        "checkpoint",
        {key: array for key, array in weights.items() if key not in record.optimizer_state},
        record.config,
        record.experiment,
        tuple(record.class_names),
        upstream,
        val_fingerprint=record.val_fingerprint,
        source=record.source,
        source_files=record.source_files,
        global_step=int(arrays.get(GLOBAL_STEP, record.global_step)),
    )


def upstream_arrays(upstream: dict[str, Pretrained]) -> dict[str, Array]:
    """Return frozen models' weights under the names that they have in a checkpoint."""
    return {
        f"{UPSTREAM}{role}/{name}": array
        for role, model in upstream.items()
        for name, array in (model.weights | upstream_arrays(model.upstream)).items()
    }


def _renamed(pretrained: Pretrained, rename: Callable[[str], str]) -> Pretrained:
    upstream = {role: _renamed(inner, rename) for role, inner in pretrained.upstream.items()}
    return dataclasses.replace(pretrained, name=rename(pretrained.name), upstream=upstream)


def _from_path(path: Path, takes_pth: bool) -> Pretrained:
    if RunFolder(path).is_run():
        return _from_run(path)
    path = next((path / name for name in WEIGHTS_FILES if (path / name).is_file()), path)
    if path.is_file() and path.suffix.lower() == ".pth" and takes_pth:
        arrays = {name: _as_float32(array) for name, array in read_state_dict(path).items()}
        return Pretrained(str(path), "pth", arrays)
    if path.is_file() and path.suffix.lower() == ".safetensors":
        return _from_safetensors(path, str(path))
    if path.is_file() and path.suffix.lower() == ".npz":
        return _from_npz(path)
    if path.is_file() and path.suffix.lower() in (".h5", ".hdf5", ".keras"):
        return Pretrained(str(path), "keras", {})
    prefix = path.parent / CHECKPOINT_PART.sub("", path.name)
    if prefix.name and checkpoint_file(prefix, INDEX).is_file():
        try:
            if RunFolder(prefix.parent).is_run():
                saved = Checkpoints(prefix.parent).read(prefix.name)
                return _from_checkpoint(RunFolder(prefix.parent), prefix.name, saved)
            arrays = (
                read_stored(prefix)[0]
                if checkpoint_file(prefix, STATE).exists()
                else read_bundle(prefix)
            )
        except Damaged as error:
            raise InputError(
                f"{prefix}: the checkpoint is damaged ({error}). Use another."
            ) from error
        return Pretrained(str(prefix), "checkpoint", _foreign(arrays))
    RunFolder(path).refuse_if_stranded()
    pickled = (
        " PyTorch's .pth is a pickle, which is never loaded."
        if path.suffix in (".pth", ".pt", ".bin")
        else ""
    )
    raise InputError(
        f"{path}: {'is not' if path.exists() else 'does not exist. It should be'} a run folder, a "
        f"checkpoint prefix, an .npz, a .safetensors or a Keras file, or hf:OWNER/NAME.{pickled}"
    )


def _from_run(path: Path) -> Pretrained:
    """Read the checkpoint of the run's best score or, if it has none, its newest."""
    folder, checkpoints = RunFolder(path), Checkpoints(path)
    for _ in range(_TRIES):  # a live run may be replacing it right now
        if (best := _claimed_best(folder)) and (found := checkpoints.that_scored(best)):
            if found[0] != best.name:
                log.warning(
                    "%s is damaged or out of date, so its original is used.", path / best.name
                )
            return _from_checkpoint(folder, *found)
    for _ in range(_TRIES):
        if not (steps := checkpoints.steps()):
            raise InputError(f"{path}: has no readable checkpoint yet. Train it first.")
        name = best.name if best else f"model-{steps[0]}"
        if not best:
            with contextlib.suppress(Damaged):
                return _from_checkpoint(folder, name, checkpoints.read(name))
    if not (other := checkpoints.newest()):
        raise InputError(f"{path}: has no readable checkpoint. Restore its files from a copy.")
    raise InputError(
        f"{path / name}: the run's {'best' if best else 'newest'} checkpoint is damaged. Restore "
        f"it from a copy, or name another, such as {path}/model-{other.state.step}."
    )


def _claimed_best(folder: RunFolder) -> Best | None:
    status = folder.status()
    if status.global_step is None and (newest := Checkpoints(folder.path).newest()):
        return newest.state.best
    return status.best


def _from_checkpoint(folder: RunFolder, name: str, saved: Snapshot) -> Pretrained:
    manifest, config, made_under = folder.manifest(), folder.config(), saved.state.made_under
    used, prefix = made_under.config_for_use(manifest, config), folder.path / name
    if changed := [
        f"model.{key}" for key, value in used["model"].items() if config["model"].get(key) != value
    ]:
        log.info(
            "%s was saved before %s changed, and keeps its own config.", prefix, ", ".join(changed)
        )
    tuned = {key: x for key, x in saved.state.tuned.items() if used["model"].get(key) is None}
    used, digest = merge(used, {"model": tuned}), made_under.data_record
    record = made_under.replace(
        experiment=manifest.experiment, config=used, val_fingerprint=made_under.validation
    )
    return dataclasses.replace(
        assemble(str(prefix), saved.arrays, record),
        call_base_init=manifest.call_base_init,
        data_record=DataRecord.read(folder.examples(digest), digest) if digest else None,
        data_notice=made_under.data_notice,
    )


def _from_npz(path: Path) -> Pretrained:
    arrays = read_npz(path)
    if ABOUT not in arrays:
        return Pretrained(str(path), "npz", _foreign(arrays))
    try:
        stored = migrations.upgrade_model(json.loads(arrays.pop(ABOUT).tobytes()))
        return assemble(str(path), arrays, ModelRecord.model_validate(stored))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: its {ABOUT} cannot be read. Export it again.") from error


def _foreign(arrays: Weights) -> dict[str, Array]:
    named = evaluation_weights({name.removesuffix(":0"): array for name, array in arrays.items()})
    return {
        name: _as_float32(array)
        for name, array in named.items()
        if not _OPTIMISER_SLOT.search(name)
    }


def _as_float32(array: Array) -> Array:
    return array if array.dtype.kind in "iubSU" else array.astype(np.float32, copy=False)


def _from_safetensors(path: Path, name: str) -> Pretrained:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    import safetensors.numpy

    try:
        with path.open("rb") as file:
            (header_bytes,) = struct.unpack("<Q", file.read(8))
        if header_bytes > path.stat().st_size or path.stat().st_size > limits.ARRAY_BYTES:
            raise ValueError(
                f"it claims more bytes than it has, or than the limit of {limits.ARRAY_BYTES:,}"
            )
        arrays = safetensors.numpy.load_file(path)
    except (OSError, ValueError, TypeError, struct.error, safetensors.SafetensorError) as error:
        raise InputError(
            f"{name}: cannot be read as a .safetensors file ({error}). Fetch it again."
        ) from error
    weights = {key: _as_float32(array) for key, array in arrays.items()}
    config, preprocessing = (_json_beside(path, name) for name in HUB_FILES)
    return Pretrained(
        name, "safetensors", weights, hub_config=config or {}, hub_preprocessing=preprocessing
    )


def _json_beside(weights: Path, name: str) -> dict[str, Any] | None:
    if not (path := fetched(weights.with_name(name))).is_file():
        return None
    try:
        content = json.loads(read_text(path, limits.CONFIG_BYTES * 16))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON ({error}). Fetch it again.") from error
    return content if isinstance(content, dict) else {}


def _download(repository: str, check: ConfigCheck | None) -> Path:
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    def fetch(name: str, commit: str | None = None) -> Path:
        cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=commit)
        if not isinstance(cached, str):
            log.info("Downloading %s of hf:%s", name, repository)
            cached = huggingface_hub.hf_hub_download(repository, name, revision=commit)
        return Path(str(cached))

    disable_progress_bars()
    try:
        config = fetch(HUB_FILES[0])
        commit = config.parent.name  # The cache has a folder for each, and all files must share it.
        content = _json_beside(config, config.name) or {}
        if check:
            check(f"hf:{repository}", content)
        if "model_type" in content:  # which only transformers writes
            with contextlib.suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
                fetch(HUB_FILES[1], commit)
        return fetch(WEIGHTS_FILES["_class_name" in content], commit)
    except InputError:
        raise
    # The hub's client and the HTTP library under it each have their own kinds.
    except Exception as error:
        raise InputError(
            f"hf:{repository}: cannot be fetched ({type(error).__name__}). Check the name and the "
            "network, or give the path of a .safetensors with its config.json beside it."
        ) from error
