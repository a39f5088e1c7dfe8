"""Calling the `__init__` of an existing ModelDesc that an experiment derives from."""

import inspect
from typing import Any

from tensorpack import ModelDescBase

from launcher.config.schema import Config, ModelSettings
from launcher.core.console import log
from launcher.core.errors import InputError

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def construct(model: Any, config: Config, experiment: type, call_base_init: bool) -> None:
    """Run the constructors of `model`, whose class derives from `experiment`.

    That of an existing ModelDesc knows no config, so it gets the `model` section's values by the
    names of its parameters. It is left to a subclass's `__init__` that names its class.

    Args:
        model: A new instance.
        config: The final config.
        experiment: The base class of all experiments.
        call_base_init: False to skip the existing ModelDesc's `__init__`.
    """
    owners = [cls for cls in type(model).__mro__[:-1] if "__init__" in vars(cls)]
    existing = [cls for cls in owners if issubclass(cls, ModelDescBase)]
    existing = [cls for cls in existing if not issubclass(cls, experiment)]
    model.config = config
    if existing and owners[0] is existing[0] and call_base_init:
        _call(existing[0], model, config, must=True)
        return
    ahead = owners[: owners.index(experiment)]
    named = {name for cls in ahead for name in _names_in(vars(cls)["__init__"])}
    behind = [cls for cls in existing if cls not in ahead]
    if behind and call_base_init and not named & {cls.__name__ for cls in behind}:
        _call(behind[0], model, config, must=not ahead)
    type(model).__init__(model, config)


def _call(owner: type, model: Any, config: Config, must: bool) -> None:
    """Call `owner.__init__`. Unless it `must` be, only warn if an argument is missing."""
    init, settings = vars(owner)["__init__"], config.model
    fields = type(settings).model_fields
    # An inherited key such as learning_rate has a default that the user never chose.
    bases = type(settings).__mro__[: type(settings).__mro__.index(ModelSettings)]
    declared = {name for base in bases for name in inspect.get_annotations(base)}
    arguments, missing = {}, []
    for name, parameter in list(inspect.signature(init).parameters.items())[1:]:
        is_required = parameter.default is parameter.empty
        if parameter.kind not in _BY_NAME:
            continue
        if name in fields and (is_required or name in declared):
            arguments[name] = getattr(settings, name)
        elif is_required and name == "config":
            arguments[name] = config
        elif is_required:
            missing.append(name)
    experiment = type(model).__name__
    if missing:
        message = (
            f"{owner.__name__}.__init__ needs {', '.join(missing)}. Declare that in "
            f"{experiment}.Settings, or call {owner.__name__}.__init__(self, ...) from "
            f"{experiment}.__init__(self, config)."
        )
        if must:
            raise InputError(message)
        log.warning("%s Until then it is not called.", message)
        return
    init(model, **arguments)
    if model.config is not config:
        raise InputError(
            f"{owner.__name__}.__init__ sets self.config, which the launcher needs. Rename it."
        )


def _names_in(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (*code.co_names, *code.co_freevars) if code else ()
