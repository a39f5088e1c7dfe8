"""Opening a trained model, with or without its data. Nothing here writes to a run folder."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorpack.callbacks.inference_runner import InferenceRunnerBase

from launcher.assembly import loading
from launcher.assembly.data_loader import DataLoader, training_loader
from launcher.assembly.request import Request
from launcher.assembly.weights import load_weights
from launcher.callbacks.base import unwrapped
from launcher.callbacks.stock import is_replaceable
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.names import HUB_FILES
from launcher.compat.tensorpack_internals import logger_dir
from launcher.config.schema import Config
from launcher.config.trees import Tree, flatten
from launcher.core.arrays import digest
from launcher.core.console import log, quietly
from launcher.core.environment import is_url, place_of
from launcher.core.errors import InputError
from launcher.core.variables import matches
from launcher.dataflows.datasets.load import OtherData, RunData
from launcher.dataflows.datasets.split_names import split_word
from launcher.dataflows.datasets.splits import Purpose
from launcher.distributed.devices import choose_devices
from launcher.inference.evaluator import Evaluator, stock_evaluator, validation_evaluator
from launcher.inference.outputs import Outputs
from launcher.models import registry
from launcher.models.base.capabilities import (
    FeatureExtractor,
    FlipAverager,
    Sampler,
    WeightConverter,
)
from launcher.models.base.context import Context, Pretrained
from launcher.models.base.dataset_experiment import DatasetExperiment, with_values
from launcher.models.base.experiment import Experiment, watches_test
from launcher.models.base.source import is_built_in

# A run's own choice of devices says nothing about the machine on which it is used later.
_ANY_MACHINE = {
    "trainer": {"type": "auto"}
    | dict.fromkeys(("num_gpus", "cpu_towers", "num_threads", "num_parallel"))
}
_VALIDATION_KEYS = (
    "limit_val",
    "train_val_split",
    "fold",
    "folds",
)  # they choose the validation examples
_PURPOSES = {"train": Purpose.EVAL_TRAIN, "val": Purpose.VALIDATE, "test": Purpose.TEST}
_ALL_OF_THE_DATA = {"dataset": {"limit_train": None, "limit_val": None}}


@dataclasses.dataclass(frozen=True)
class Trained:
    """A model with its trained weights.

    Attributes:
        name: The experiment's name, as a run records it.
        model: The model, with the weights' config under the request's.
        pretrained: The weights, and what was saved with them.
        request: The flags of the command that opened it.
    """

    name: str
    model: Experiment
    pretrained: Pretrained
    request: Request

    @functools.cached_property
    def stock_evaluators(self) -> list[Evaluator]:
        """The data of the stock InferenceRunners among the model's own callbacks."""
        if is_built_in(type(self.model)):
            return []
        try:
            with tempfile.TemporaryDirectory() as folder, logger_dir(folder):
                callbacks = list(unwrapped(self.model.callbacks()))
        except Exception as error:  # It was written for training, and may need that split.
            log.warning("The figures of the model's callbacks() are left out: %r", error)
            return []
        runners = [found for found in callbacks if isinstance(found, InferenceRunnerBase)]
        if not all(map(is_replaceable, runners)):
            log.warning("An InferenceRunner with its own tower or input runs only in training.")
        return [stock_evaluator(self.model, found) for found in runners if is_replaceable(found)]

    def sampler(self) -> Sampler:
        """Return the model, or raise `InputError` if it cannot be sampled."""
        if not isinstance(self.model, Sampler):
            raise InputError(f"{type(self.model).__name__} is not a model that can be sampled.")
        return self.model

    def job(self, options: object) -> dict[str, str]:
        """Return digests of all but the inputs that decides a command's results, for `Journal`."""
        keys = flatten(self.model.config.model_dump(mode="json"))
        of_machine = (
            "dataset.path",
            "dataset.more_paths",
            "dataset.cache_gb",
            *flatten(_ANY_MACHINE),
        )
        config = {key: value for key, value in keys.items() if key not in of_machine}
        runs = [self.pretrained, *self.pretrained.upstream.values()]
        return {
            "the model": digest(*(f"{run.fingerprint()} {run.source}" for run in runs)),
            "the config": digest(repr(config)),
            "a flag": digest(repr((options, self.request.tta))),
        }

    def outputs(self, flag: str, more_inputs: Iterable[Path | str] = ()) -> Outputs:
        """Return the guard that keeps the files of `flag` off this model's inputs and data."""
        config = None if isinstance(self.request.config, Mapping) else self.request.config
        weights = Path(self.pretrained.name)
        beside_weights = map(weights.with_name, HUB_FILES if self.pretrained.hub_config else ())
        inputs = [config, weights, *beside_weights, self.name.rpartition(":")[0], *more_inputs]
        runs = [self.pretrained, *self.pretrained.upstream.values()]
        data = [*self.model.config.dataset.paths]
        for own in (run.config.get("dataset", {}) for run in runs):
            data += [own.get("path"), *own.get("more_paths", ())]
        named = _paths_in(self.model.config)
        return Outputs(flag, inputs + named, data + [path for path in named if path.is_dir()])


def open_trained(target: str, request: Request, purpose: Purpose | None = None) -> Trained:
    """Open a trained model.

    Args:
        target: A run, one of its checkpoints, or an experiment whose weights `request.load` names.
        request: Config that overrides the weights' own, and the devices to use.
        purpose: What to open the model's data for. By default no data is opened.

    Returns:
        The model and its weights.
    """
    loaded = _load(target, request)
    return loaded.build(loaded.config, purpose)


def open_for_evaluation(
    target: str, request: Request, split: str | None
) -> tuple[Trained, Evaluator]:
    """Open a trained model with the examples of `split`, or else its validation examples."""
    purpose = None if split is None else _PURPOSES.get(split_word(split) or "")
    if split is not None and not purpose:
        raise InputError(f"--split {split}: should be train, val or test.")
    loaded = _load(target, request)
    _refuse_headless(loaded)
    return _open_split(loaded, purpose) if purpose else _open_with_data(loaded)


def open_with_splits(target: str, request: Request) -> tuple[Trained, Evaluator, DataLoader | None]:
    """Open a trained model with the examples that `eval` takes, and the training split if any."""
    loaded = _load(target, request)
    if _is_headless(loaded) and issubclass(loaded.experiment, FeatureExtractor):
        config = with_values(loaded.config, "model", num_labels=0)  # so that labels are ignored
        loaded = dataclasses.replace(loaded, config=config)
    else:
        _refuse_headless(loaded)
    trained, validation = _open_with_data(loaded)
    if not issubclass(loaded.experiment, DatasetExperiment):
        return trained, validation, training_loader(trained.model)
    try:
        with quietly():  # The data has been described once.
            return trained, validation, _open_split(loaded, Purpose.EVAL_TRAIN)[1]
    except InputError as error:
        log.info("No training split is used: %s", str(error).splitlines()[0])
        return trained, validation, None


@dataclasses.dataclass(frozen=True)
class _Loaded:
    """Weights that have been read, with all that their model needs except data."""

    name: str
    experiment: type[Experiment]
    pretrained: Pretrained
    request: Request
    config: Config
    context: Context

    def with_keys(self, *keys: Tree) -> Config:
        """Return the config with `keys` over the weights' own, and under the request's."""
        layers = [_ANY_MACHINE, *keys, *self.request.layers]
        return loading.configure_over(self.experiment, self.pretrained.config, layers)

    def as_other_data(self) -> "_Loaded":
        """Return the same, for data whose splits owe nothing to the run."""
        pretrained = dataclasses.replace(self.pretrained, data_record=None, val_fingerprint=None)
        return dataclasses.replace(self, pretrained=pretrained)

    def build(self, config: Config, purpose: Purpose | None) -> Trained:
        record, is_started = self.pretrained.data_record, bool(self.pretrained.val_fingerprint)
        run_data = RunData(record, is_started, bool(self.request.data) or not _is_same_place(self))
        context = dataclasses.replace(self.context, run_data=run_data)
        model = loading.build_model(self.experiment, config, context, purpose)
        return Trained(self.name, model, self.pretrained, self.request)

    def build_with_loader(self, config: Config, purpose: Purpose) -> tuple[Trained, Evaluator]:
        trained = self.build(config, purpose)
        loader = validation_evaluator(trained.model) or next(iter(trained.stock_evaluators), None)
        if not loader:
            raise InputError(
                f"{self.experiment.__name__} has no validation data. Give some with --data."
            )
        return trained, loader


def _load(target: str, request: Request) -> _Loaded:
    place_of(target, "RUN")
    layers: list[Tree] = [_ANY_MACHINE, *request.layers]
    name, experiment, pretrained = _read_weights(target, request)
    config = loading.configure_over(experiment, pretrained.config, layers)
    devices = choose_devices(config.trainer, request.gpu_ids())
    context = loading.trained_context(experiment, config, pretrained, devices)
    if request.tta and not issubclass(experiment, FlipAverager):
        raise InputError(
            f"--tta: is for classes, masks, boxes and keypoints, not for {experiment.__name__}. "
            "Leave it out."
        )
    context = dataclasses.replace(context, tta=request.tta)
    edited = loading.edited_code(experiment, pretrained) + loading.edited_upstream(context.upstream)
    if edited:
        change = f"The code of {', '.join(edited)} has changed since {pretrained.name} was trained"
        if not request.load:
            raise InputError(
                f"{change}, so its results would not be the run's. Undo the edit or, to use these "
                f"weights with the new code, give {name} --load {pretrained.name}"
            )
        log.info("%s.", change)
    return _Loaded(name, experiment, pretrained, request, config, context)


def _read_weights(target: str, request: Request) -> tuple[str, type[Experiment], Pretrained]:
    """Return the name and the class of the experiment that `target` means, and its weights."""
    names_a_class = ":" in target and not is_url(target) and not Path(target).exists()
    is_experiment = target in registry.entries() or names_a_class
    is_run = is_url(target) or RunFolder(Path(target)).is_run()
    if not request.load and (is_run or not is_experiment):
        pretrained = load_weights(target)
        if not pretrained.experiment:
            raise InputError(
                f"{target}: is not from a run. Name the experiment, and give this with --load."
            )
        return pretrained.experiment, loading.experiment_of(pretrained), pretrained
    if is_run and not is_experiment:
        raise InputError(
            f"{target} is a run, and has its own weights. Leave out --load, or name the experiment."
        )
    name = registry.canonical(target)
    experiment = registry.find(name)
    default = Path("runs", registry.short_name(name))
    if not request.load and not RunFolder(default).is_run():
        raise InputError(
            f"{target} needs weights. Give --load WEIGHTS, or a run folder in its place."
        )
    return name, experiment, loading.convert_weights(name, experiment, request.load or default)


def _open_with_data(loaded: _Loaded) -> tuple[Trained, Evaluator]:
    """Choose the examples to evaluate on.

    A run's own data gives its validation examples, even if it has moved. Other data is taken whole.
    """
    pretrained, config = loaded.pretrained, loaded.config
    if pretrained.val_fingerprint:
        if pretrained.data_record:
            own = _recorded_split(loaded, config, Purpose.VALIDATE)
        else:
            own = _own_data_in_place(loaded) if _is_same_place(loaded) else _own_data_moved(loaded)
        if own:
            return own
        if pretrained.data_notice:
            log.info(
                "%s If these are its files, it may have trained on them.", pretrained.data_notice
            )
        config = _for_other_data(loaded)
    else:
        is_published = "path" not in pretrained.config.get("dataset", {})
        if (
            is_published
            and pretrained.class_names
            and not (config.dataset.name or config.dataset.path)
        ):
            raise InputError("Give the images to evaluate on with --data.")
    return loaded.build_with_loader(config, Purpose.EVAL_EXTERNAL)


def _open_split(loaded: _Loaded, purpose: Purpose) -> tuple[Trained, Evaluator]:
    """Open the split that --split names, as a run on this data has it."""
    is_own = _is_same_place(loaded)
    if loaded.pretrained.data_record:
        keys = {} if purpose is Purpose.VALIDATE else {"dataset": {"limit_val": None}}
        if found := _recorded_split(loaded, loaded.with_keys(keys), purpose):
            return found
        is_own = False
    if purpose is Purpose.VALIDATE and is_own:
        return _own_data_in_place(loaded)
    if is_own and loaded.pretrained.data_notice and loaded.pretrained.val_fingerprint:
        trained, _ = _own_data_in_place(loaded)  # It refuses splits that are no longer the run's.
        is_best = Path(loaded.pretrained.name).name.startswith(("min-", "max-"))
        if purpose is Purpose.TEST and is_best and watches_test(trained.model):
            raise InputError(
                f"--split test: its scores chose {loaded.pretrained.name}, so they would flatter "
                "it. Name the last checkpoint, as RUN/model-STEP."
            )
    if purpose is not Purpose.VALIDATE and not issubclass(loaded.experiment, DatasetExperiment):
        raise InputError(
            f"--split: {loaded.experiment.__name__} makes its own dataflow, of which only val can "
            "be evaluated."
        )
    if is_own:
        return loaded.build_with_loader(loaded.with_keys({"dataset": {"limit_val": None}}), purpose)
    return loaded.as_other_data().build_with_loader(_for_other_data(loaded), purpose)


def _recorded_split(
    loaded: _Loaded, config: Config, purpose: Purpose
) -> tuple[Trained, Evaluator] | None:
    """Return a split as the run has recorded it, or None if the data is other data."""
    try:
        return loaded.build_with_loader(config, purpose) if config.dataset.path else None
    except InputError as error:  # Other data may also lack what the run's keys name.
        if isinstance(error, OtherData) or not _is_same_place(loaded):
            return None
        raise


def _for_other_data(loaded: _Loaded) -> Config:
    nulls = loading.derived_values(loaded.experiment, {}).get("model", {})
    return loaded.with_keys(_ALL_OF_THE_DATA, {"model": nulls})


def _is_same_place(loaded: _Loaded) -> bool:
    """Return whether the config names the data that the run was trained on."""
    dataset, own = loaded.config.dataset, loaded.pretrained.config.get("dataset", {})
    path = dataset.path and str(dataset.path)
    has_same_more = list(map(str, dataset.more_paths)) == own.get("more_paths", [])
    return "path" in own and has_same_more and (dataset.name, path) == (own["name"], own["path"])


def _own_data_in_place(loaded: _Loaded) -> tuple[Trained, Evaluator]:
    trained, loader = loaded.build_with_loader(loaded.config, Purpose.VALIDATE)
    is_same = loader.fingerprint() == loaded.pretrained.val_fingerprint
    notice = loaded.pretrained.data_notice
    if (
        loaded.config.dataset.path
        and isinstance(trained.model, DatasetExperiment)
        and not loaded.request.data
    ):
        is_read_alike = not notice or dict(trained.model.config.dataset) == dict(
            loaded.config.dataset
        )
        if not (is_read_alike and (is_same or _own_data_moved(loaded))):
            raise InputError(
                f"These are not the examples that the run was validated on. {notice}".strip()
                + " It may have trained on some of them. Give images that it has not seen with "
                "--data."
            )
    if notice and is_same:
        log.info(
            "The run's splits may share copies of an image or a group. check-data finds copies."
        )
    if not is_same:
        log.warning(
            "%s", f"These are not the examples that the run was validated on. {notice}".strip()
        )
    return trained, loader


def _own_data_moved(loaded: _Loaded) -> tuple[Trained, Evaluator] | None:
    """Return the validation split if the data is the run's own in a new place, and else None."""
    config, expected = loaded.config, loaded.pretrained.val_fingerprint
    try:
        trained, loader = loaded.build_with_loader(config, Purpose.VALIDATE)
    except InputError:
        return None
    if loader.fingerprint() == expected:
        return trained, loader
    # The request may choose other validation examples from the same data. Undo that, and compare.
    own = loaded.pretrained.config["dataset"]
    undo = {
        key: own.get(key)
        for key in _VALIDATION_KEYS
        if getattr(config.dataset, key) != own.get(key)
    }
    if not undo:
        return None
    as_trained = config.replace(dataset=config.dataset.replace(**undo))
    _, original = loaded.build_with_loader(as_trained, Purpose.VALIDATE)
    return (trained, loader) if original.fingerprint() == expected else None


def _paths_in(config: Config) -> list[Path]:
    """Return the files and folders that a model's own keys name, since it may read them."""
    values: list[Any] = []
    for value in flatten(config.model.model_dump()).values():
        values += value if isinstance(value, list | tuple) else [value]
    files = [value for value in values if isinstance(value, str) and os.path.isfile(value)]  # noqa: PTH113
    return [*map(Path, files), *(value for value in values if isinstance(value, Path))]


def _is_headless(loaded: _Loaded) -> bool:
    """Return whether the weights are a converted backbone's, with nothing on top."""
    pretrained, experiment = loaded.pretrained, loaded.experiment
    is_backbone = bool(pretrained.config) and not pretrained.experiment
    has_head = any(matches(name, experiment.head) for name in pretrained.weights)
    lacks_head = bool(experiment.head) and not has_head
    return is_backbone and issubclass(experiment, WeightConverter) and lacks_head


def _refuse_headless(loaded: _Loaded) -> None:
    if _is_headless(loaded):
        raise InputError(
            f"{loaded.pretrained.name}: has no trained head for this task. Train one "
            f"with: python -m launcher run {registry.short_name(loaded.name)} --load ... --data ..."
        )
