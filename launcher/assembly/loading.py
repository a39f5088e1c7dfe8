"""The steps from an experiment's class to a model: its config, weights, upstream runs and data."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from launcher.assembly.request import Request
from launcher.assembly.weights import load_weights
from launcher.config.resolve import config_class, merge_layers, resolve
from launcher.config.schema import Config
from launcher.config.settings import NOT_LOADED
from launcher.config.trees import Tree, flatten, merge
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.variables import matches
from launcher.dataflows import questions
from launcher.dataflows.datasets.splits import Purpose
from launcher.distributed.devices import Devices
from launcher.models import registry
from launcher.models.base.capabilities import WeightConverter
from launcher.models.base.context import Context, DatasetInfo, Dependency, Frozen, Pretrained
from launcher.models.base.dataset_experiment import DatasetExperiment
from launcher.models.base.experiment import TEACHER, TEACHER_KEY, Experiment, has_custom_optimizer
from launcher.models.base.source import edits, is_built_in
from launcher.models.recipes import Facts, weight_scale

# These keys of `model` describe what loaded weights were trained for, and not their network.
_TASK_KEYS = ("learning_rate", "num_labels")


def configure(experiment: type[Experiment], layers: Iterable[Tree]) -> Config:
    """Resolve an experiment's config.

    Args:
        experiment: The class that gives the schema and the defaults.
        layers: Config trees, each of which overrides the defaults and those before it.

    Returns:
        The checked config. Keys that follow from the data may still be null.
    """
    schema = config_class(
        experiment.DatasetSettings, experiment.Settings, has_custom_optimizer(experiment)
    )
    return resolve(schema, [experiment.defaults, *layers])


def experiment_of(pretrained: Pretrained) -> type[Experiment]:
    """Return the class that trained a run's weights, if the user trusts its code."""
    return registry.find_trusted(pretrained.experiment or "", pretrained.name)


def derived_values(experiment: type[Experiment], stored: Tree) -> Tree:
    """Return the value that `stored` has for each of the experiment's `derived_keys`, or null."""
    values: Tree = {}
    for section, _, key in (name.partition(".") for name in experiment.derived_keys):
        values.setdefault(section, {})[key] = stored.get(section, {}).get(key)
    return values


def configure_over(
    experiment: type[Experiment], of_weights: Tree, layers: Iterable[Tree]
) -> Config:
    """Resolve an experiment's config on top of the config that came with some weights.

    Args:
        experiment: The class that gives the schema and the defaults.
        of_weights: A run's stored config, or the keys that foreign weights imply.
        layers: Config trees that override it.

    Returns:
        The checked config. An image_shape of only height and width keeps the weights' channels.
    """
    # A null rate was that of the model's own optimiser, which may have been removed since.
    if of_weights.get("model", {}).get("learning_rate", 0) is None:
        model = {key: value for key, value in of_weights["model"].items() if key != "learning_rate"}
        of_weights = of_weights | {"model": model}
    config = configure(experiment, [of_weights, *layers])
    trained_on = of_weights.get("model", {}).get("image_shape")
    shape = config.model.image_shape
    if trained_on and shape and len(shape) == 2:
        return config.replace(model=config.model.replace(image_shape=(*shape, *trained_on[2:])))
    return config


def build_model(
    experiment: type[Experiment],
    config: Config,
    context: Context,
    purpose: Purpose | None = None,
    fake_data: bool = False,
    with_recipe: Callable[[DatasetInfo], Config] | None = None,
) -> Experiment:
    """Open the data, fill the config from it, and construct the model.

    Args:
        experiment: The model's class. Only a `DatasetExperiment` has data to open here.
        config: The resolved config.
        context: The devices, the upstream models and the class names of any trained weights.
        purpose: What to open the data for, or None for a model without data.
        fake_data: Whether to stand in for training data that is not there.
        with_recipe: For a new run, gives the config once the data is known.

    Returns:
        The model, whose config is final.
    """
    if purpose is None or not issubclass(experiment, DatasetExperiment):
        return experiment.with_context(config, context)
    with questions.settled(context.run_data.has_settled_questions(purpose)):
        if fake_data:
            info = experiment.open_fake_data(config, context)
        else:
            info = experiment.open_data(config, context, purpose)
            config = with_recipe(info) if with_recipe else config
        return experiment.with_data(config, context, info)


def convert_weights(name: str, experiment: type[Experiment], source: Any) -> Pretrained:
    """Read the weights that --load names, under the variable names of the experiment `name`.

    Those of another experiment's run come without its config, which says nothing about this one.
    """
    check = experiment.check_architecture if issubclass(experiment, WeightConverter) else None
    pretrained = load_weights(source, check)
    if issubclass(experiment, WeightConverter):
        pretrained = experiment.convert_weights(pretrained)
    elif pretrained.format == "keras":
        raise InputError(
            f"{source}: {experiment.__name__} cannot take a Keras file by --load. Call "
            "load_weights in the build function of its KerasModel."
        )
    trained_by = pretrained.experiment
    if trained_by and registry.short_name(trained_by) != registry.short_name(name):
        return Pretrained(pretrained.name, pretrained.format, pretrained.weights)
    return pretrained


def network_config_of(pretrained: Pretrained, experiment: type[Experiment]) -> Tree:
    """Return the keys that describe the network of --load, and its recipe for fine-tuning.

    They override the experiment's defaults, and the user's config overrides them.
    """
    model = pretrained.config.get("model", {})
    fields = experiment.Settings.model_fields
    left_out = {*_TASK_KEYS, *(name for name in fields if NOT_LOADED in fields[name].metadata)}
    network = {name: value for name, value in model.items() if name not in left_out}
    return merge({"model": network}, pretrained.recipe)


def recipe_for(
    experiment: type[Experiment],
    config: Config,
    info: DatasetInfo,
    start_from: Pretrained | None,
    request: Request,
) -> Tree:
    """Return the keys that a new run derives from its data, and log those that change something."""
    assert issubclass(experiment, DatasetExperiment)
    if not is_built_in(experiment):  # A subclass has defaults of its own.
        return {}
    if not info.images.short_side:  # No image is readable, and training names the first.
        return {}
    given = frozenset(flatten(merge_layers(type(config), request.layers)))
    facts = Facts(
        len(info.splits.splits[0]),
        info.images,
        start_from is not None,
        weight_scale(start_from.weights) if start_from and not start_from.experiment else None,
        flatten(config.model_dump(mode="json")),
        given,
        start_from is not None and not start_from.uncovered,
        info.splits.task,
    )
    recipe = experiment.recipe(facts, info.splits.splits[0])
    changed = [
        f"{key}={json.dumps(value)}"
        for key, value in flatten(recipe).items()
        if key in facts.config and key not in given and value != facts.config[key]
    ]
    if changed:
        log.info("defaults for %s training examples: %s", f"{facts.examples:,}", ", ".join(changed))
    return recipe


def load_dependencies(
    experiment: type[Experiment], config: Config, saved: dict[str, Pretrained]
) -> dict[str, Pretrained]:
    """Return the weights of each upstream role: the run's `saved` copy, or else the config's."""
    return {
        role: saved.get(role) or _load_dependency(dependency)
        for role, dependency in _dependencies(experiment, config).items()
    }


def swapped_dependencies(
    experiment: type[Experiment], config: Config, saved: dict[str, Pretrained], old_config: Tree
) -> dict[str, str]:
    """Return the config key of each upstream role whose path is new and holds other weights.

    An unchanged path is not read.
    """
    before, now = flatten(old_config), flatten(config.model_dump(mode="json"))
    swapped = {}
    for role, dependency in _dependencies(experiment, config).items():
        if role in saved and before.get(dependency.key) != now.get(dependency.key):
            with contextlib.suppress(InputError):  # the path is gone, and the saved copy will do
                if _read(dependency).fingerprint() != saved[role].fingerprint():
                    swapped[role] = dependency.key
    return swapped


def freeze(upstream: dict[str, Pretrained], devices: Devices) -> dict[str, Frozen]:
    """Construct the model of each upstream role, and pair it with its weights."""
    frozen = {}
    for role, pretrained in upstream.items():
        experiment = experiment_of(pretrained)
        config = configure_over(experiment, pretrained.config, [])
        context = trained_context(experiment, config, pretrained, devices, is_inner=True)
        frozen[role] = Frozen(build_model(experiment, config, context), pretrained)
    return frozen


def edited_code(experiment: type[Experiment], pretrained: Pretrained) -> list[str]:
    """Name the user's classes and files that have changed since they trained `pretrained`."""
    return (
        edits(experiment, pretrained.source, pretrained.source_files) if pretrained.source else []
    )


def edited_upstream(upstream: Mapping[str, Frozen]) -> list[str]:
    """Do as `edited_code` does for frozen models, and for those inside them."""
    return [
        name
        for model, pretrained in ((frozen.model, frozen.pretrained) for frozen in upstream.values())
        for name in edited_code(type(model), pretrained) + edited_upstream(model.upstream)
    ]


def trained_context(
    experiment: type[Experiment],
    config: Config,
    pretrained: Pretrained,
    devices: Devices,
    is_inner: bool = False,
) -> Context:
    """Return a context with the class names and upstream models that were saved with weights.

    A backbone that the config names anew is read, unless the model `is_inner`: frozen inside
    another.
    """
    needed = {role: inner for role, inner in pretrained.upstream.items() if role != TEACHER}
    dependencies = experiment.dependencies_of(config)
    before, now = flatten(pretrained.config), flatten(config.model_dump(mode="json"))
    for role, dependency in dependencies.items():
        is_saved = role in needed and before.get(dependency.key) == now.get(dependency.key)
        if dependency.loaded_by and not (is_inner or is_saved):
            needed[role] = _load_dependency(dependency)
    built_on = {role for role in dependencies if not dependencies[role].loaded_by}
    kept = {role: needed[role] for role in built_on & set(needed)}
    for key in swapped_dependencies(experiment, config, kept, pretrained.config).values():
        raise InputError(
            f"{key} names other weights than those that {pretrained.name} was trained with, and "
            "holds. Leave it out."
        )
    if missing := built_on - set(needed):
        raise InputError(
            f"{pretrained.name}: does not hold the {missing.pop()} that this experiment builds on."
        )
    return Context(
        devices,
        freeze(needed, devices),
        pretrained.class_names,
        trained_settings=pretrained.config.get("model", {}),
        class_order=pretrained.class_names,
        call_base_init=pretrained.call_base_init,
    )


def _dependencies(experiment: type[Experiment], config: Config) -> dict[str, Dependency]:
    own, teacher = experiment.dependencies_of(config), config.trainer.distillation.teacher
    return own | {TEACHER: Dependency(teacher, TEACHER_KEY)} if teacher else own


def _read(dependency: Dependency) -> Pretrained:
    name = dependency.loaded_by or dependency.example
    if not (name and issubclass(experiment := registry.find(name), WeightConverter)):
        return load_weights(dependency.path)
    pretrained = load_weights(dependency.path, experiment.check_architecture, experiment.takes_pth)
    if not (dependency.loaded_by or pretrained.hub_config):
        return pretrained
    converted = experiment.convert_weights(pretrained)
    if converted.experiment not in (None, name):
        raise InputError(
            f"{dependency.path} is a {converted.experiment} run. Give a {name}'s weights."
        )
    weights = {
        key: value for key, value in converted.weights.items() if not matches(key, experiment.head)
    }
    return Pretrained(converted.name, converted.format, weights, converted.config, name)


def _without_backbones(pretrained: Pretrained, experiment: type[Experiment]) -> Pretrained:
    """Drop the backbones of a run's losses and metrics, lest every new checkpoint hold them."""
    own = experiment.dependencies_of(configure_over(experiment, pretrained.config, []))
    spare = {role for role in own if own[role].loaded_by}
    upstream = {role: inner for role, inner in pretrained.upstream.items() if role not in spare}
    return dataclasses.replace(pretrained, upstream=upstream)


def _load_dependency(dependency: Dependency) -> Pretrained:
    path, key, protocol, example, _ = dependency
    try:
        pretrained = _read(dependency)
    except InputError as error:
        can_be_made = example and not (str(path).startswith("hf:") or Path(path).suffix)
        cure = f" To make it: python -m launcher run {example} --dir {path}" if can_be_made else ""
        raise InputError(f"{key}: {error}{cure}") from error
    if not pretrained.experiment:
        other = (
            ", or fetch its config.json" if example and pretrained.format == "safetensors" else ""
        )
        raise InputError(
            f"{key}: {path} has no run's config beside it. Give a run's checkpoint{other}."
        )
    experiment = experiment_of(pretrained)
    if protocol and not issubclass(experiment, protocol):
        raise InputError(
            f"{key}: {path} is a {pretrained.experiment} run. Give a {example} run, or that of "
            f"another {protocol.__name__}."
        )
    if not dependency.loaded_by:
        log.info("Building on %s", pretrained.name)
    return _without_backbones(pretrained, experiment)
