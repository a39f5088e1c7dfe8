"""Which experiments there are. Listing them imports none of them.

A run or an export can have only trusted files imported: those that the user has named before. Their
list is in the user's state folder. Links are not resolved, since a file imports its neighbours from
the folder of the link.
"""

import contextlib
import contextvars
import importlib
import importlib.metadata
import importlib.util
import json
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from launcher.compat.startup import start_tensorflow
from launcher.core.arrays import digest
from launcher.core.console import log
from launcher.core.environment import state_folder
from launcher.core.errors import InputError, suggestion

if TYPE_CHECKING:
    from launcher.models.base.experiment import Experiment


ENTRY_POINT_GROUP = "launcher.experiments"

_GUARD = 'Put what it does under `if __name__ == "__main__":`.'
_LAUNCHES = re.compile(rb"\blauncher(\.| import .*\b)(run|evaluate|load)\b")
_DELETES = re.compile(rb"\b(rmtree|unlink|os\.remove|os\.system)\(")

_given: dict[str, type] = {}  # classes that were handed to the Python API
_import_folders: dict[str, list[str]] = {}  # what each imported file needs on sys.path
_importing: contextvars.ContextVar[bool] = contextvars.ContextVar("importing", default=False)

_LIST = "trusted-code"

_trusts_all = contextvars.ContextVar("trusts_all", default=False)


class RegisteredExperiment(NamedTuple):
    target: str  # module:Class
    summary: str


BUILTIN = {
    "vqvae": RegisteredExperiment(
        "launcher.models.vqvae:VQVAE", "Vector-quantised autoencoder (van den Oord et al. 2017)"
    ),
    "pixelcnn": RegisteredExperiment(
        "launcher.models.pixelcnn:PixelCNN", "Gated PixelCNN prior over a trained VQ-VAE's codes"
    ),
    "transformer": RegisteredExperiment(
        "launcher.models.transformer:Transformer", "Transformer prior over a trained VQ-VAE's codes"
    ),
    "diffusion": RegisteredExperiment(
        "launcher.models.diffusion:Diffusion", "Diffusion transformer on pixels or on latents"
    ),
    "vae": RegisteredExperiment(
        "launcher.models.vae:VAE", "Variational autoencoder (Kingma and Welling 2014)"
    ),
    "embedding": RegisteredExperiment(
        "launcher.models.embedding:Embedding", "Softmax or triplet embeddings on a trained VQ-VAE"
    ),
    "classifier": RegisteredExperiment(
        "launcher.models.classifier:Classifier",
        "Classes or numbers from a ResNet, ViT, DINOv2, MobileNet, EfficientNet or ConvNeXt",
    ),
    "resnet": RegisteredExperiment(
        "launcher.models.resnet:ResNet", "ResNet, pre-activation ResNet, SE-ResNet and ResNeXt"
    ),
    "segmentation": RegisteredExperiment(
        "launcher.models.segmentation:Segmentation", "Semantic masks with a U-Net or any backbone"
    ),
    "hovernet": RegisteredExperiment(
        "launcher.models.hovernet:HoVerNet", "Nuclei instances and their types (Graham et al. 2019)"
    ),
    "detection": RegisteredExperiment(
        "launcher.models.detection:Detection", "Objects' boxes, without anchors, on any backbone"
    ),
    "instances": RegisteredExperiment(
        "launcher.models.instances:Instances", "Instance segmentation: a mask for each detection"
    ),
    "pose": RegisteredExperiment(
        "launcher.models.pose:Pose", "Pose estimation: the keypoints of each detection"
    ),
}


class _ScriptBegins(BaseException):
    """Ends the import of a user's file where it would train or evaluate.

    `except Exception` there must not catch it.
    """


def stop_if_importing() -> None:
    """End the import of a user's file that is under way. `run` and `evaluate` call this first."""
    if _importing.get():
        raise _ScriptBegins


@contextlib.contextmanager
def restoring_sys_path() -> Iterator[None]:
    """Take back, after the block, the folders that experiments' files have put on `sys.path`."""
    before = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = before


def entries() -> dict[str, RegisteredExperiment]:
    """Return the built-in experiments, and those that installed packages register."""
    points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return BUILTIN | {
        point.name: RegisteredExperiment(point.value, point.value)
        for point in points
        if point.name not in BUILTIN
    }


def canonical(name: str | type) -> str:
    """Return the name under which a run records its experiment, which holds from any folder."""
    if isinstance(name, type):
        return _register(name)
    if ":" not in name and name not in BUILTIN and name not in entries():
        advice = (
            f"Add the class, as in {name}:MyModel."
            if name.endswith(".py")
            else suggestion(name, entries())
        )
        raise InputError(f"There is no experiment {name}. {advice}")
    module, _, class_name = name.rpartition(":")
    return (
        f"{Path(module).expanduser().absolute()}:{class_name}" if module.endswith(".py") else name
    )


def short_name(name: str) -> str:
    """Return the registered name, or the class's."""
    return name.rpartition(":")[2]


def find(name: str) -> type["Experiment"]:
    """Return the class that the user names: `name`, `path/to/file.py:Class` or `module:Class`.

    Its file is trusted from then on, so a name that comes from data must go to `find_trusted`.
    """
    experiment = _imported(name := canonical(name))
    if _is_custom(name) and (file := _file_of(name.rpartition(":")[0])):
        remember_as_trusted(file)
    return experiment


def find_trusted(name: str, named_by: str) -> type["Experiment"]:
    """Return the class that a run or an export, `named_by`, names.

    Raises `InputError` unless it is built in, installed, imported already, or trusted.
    """
    module = (name := canonical(name)).rpartition(":")[0]
    if module and name not in _given and module not in sys.modules:
        if not (file := _file_of(module)):
            raise _missing(module)
        if _is_custom(name):
            require_trust(file, named_by)
    return _imported(name)


def _is_custom(name: str) -> bool:
    """Return whether an experiment is neither the launcher's nor an entry point."""
    module = name.rpartition(":")[0]
    if not module or module.startswith("launcher."):
        return False
    return all(name != entry.target for entry in entries().values())


def _file_of(module: str) -> str | None:
    if module.endswith(".py"):
        return module if Path(module).is_file() else None
    return file_of_module(module)


def _missing(module: str) -> InputError:
    if module.endswith(".py"):
        return InputError(
            f"{module}: no such file. If it has moved, use NEW_PATH.py:Class, with --load RUN for "
            "eval."
        )
    return InputError(f"There is no module {module}. Install it, or give the path of its .py file.")


def _imported(name: str) -> type["Experiment"]:
    if name in _given:
        return _given[name]
    target = name if ":" in name else (BUILTIN.get(name) or entries()[name]).target
    module_name, _, class_name = target.rpartition(":")
    start_tensorflow()
    from launcher.models.base.experiment import Experiment

    token = _importing.set(True)
    try:
        is_file = module_name.endswith(".py")
        module = (
            _import_file(Path(module_name), class_name) if is_file else _import_module(module_name)
        )
    except (_ScriptBegins, SystemExit):
        raise InputError(f"{module_name} runs as a script when it is imported. {_GUARD}") from None
    finally:
        _importing.reset(token)
    classes = {
        attribute: value
        for attribute, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Experiment)
    }
    if class_name not in classes and module_name == "__main__":
        raise InputError(
            f"{class_name} was defined in a notebook or at a prompt, so no other process can "
            "import it. Define it here first; or save it in a file, and in place of the run give "
            f"FILE.py:{class_name} with --load RUN."
        )
    if class_name not in classes:
        own = [
            attribute for attribute, value in classes.items() if value.__module__ == module.__name__
        ]
        advice = suggestion(class_name, own) if own else "Derive it from launcher.Experiment."
        raise InputError(f"{module_name} has no experiment class {class_name}. {advice}")
    return classes[class_name]


def _register(experiment: type) -> str:
    """A class from a script is recorded by its file, and one from a package by its module."""
    module = experiment.__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    target = (
        f"{Path(file).absolute() if file and '.' not in module else module}:{experiment.__name__}"
    )
    name = next((known for known, entry in BUILTIN.items() if entry.target == target), target)
    _given[name] = experiment
    return name


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name} is neither a module nor a .py file.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # something that the user's module imports: they need the traceback
        raise _missing(name) from error


def _import_file(path: Path, class_name: str) -> ModuleType:
    if not path.is_file():
        raise _missing(str(path))
    source = path.read_bytes()
    name = f"launcher_experiment_{digest(str(path), source)}"
    # As for a script, so that it can import its neighbours.
    folders = _import_folders.get(name, [str(path.parent)])
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    if name in sys.modules:
        return sys.modules[name]
    if b"__main__" not in source and _LAUNCHES.search(source) and _DELETES.search(source):
        raise InputError(f"{path} runs as a script, and may delete files when imported. {_GUARD}")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    before = list(sys.path)
    try:
        exec(compile(source, str(path), "exec"), vars(module))
    except BaseException as error:
        if not (isinstance(error, _ScriptBegins | SystemExit) and hasattr(module, class_name)):
            del sys.modules[name]
            raise
        log.warning("%s runs as a script, and was stopped there. %s", path, _GUARD)
    _import_folders[name] = [*(folder for folder in sys.path if folder not in before), *folders]
    return module


def usual_for(
    has_keypoints: bool, has_boxes: bool, has_masks: bool, has_labels: bool, is_loaded: bool
) -> str:
    """Return the built-in experiment that such data is usually for."""
    if has_boxes:
        return "pose" if has_keypoints else "instances" if has_masks else "detection"
    if has_masks:
        return "segmentation"
    if not has_labels:
        return "vqvae"
    return "classifier" if is_loaded else "resnet"


@contextlib.contextmanager
def trusting_all(is_on: bool) -> Iterator[None]:
    """Apply --trust-code to the block."""
    token = _trusts_all.set(is_on or _trusts_all.get())
    try:
        yield
    finally:
        _trusts_all.reset(token)


def remember_as_trusted(file: str) -> None:
    """Trust `file` from now on. In a home folder that cannot be written, nothing is kept."""
    if _is_remembered(file):
        return
    try:
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with (state_folder() / _LIST).open("a") as listed:
            listed.write(f"{json.dumps(file)}\n")
    except OSError as error:
        log.debug("%s is not remembered as trusted: %s", file, error)


def require_trust(file: str, named_by: str) -> None:
    """Raise `InputError` unless the user trusts `file`, which the data `named_by` asks for."""
    if not (_trusts_all.get() or _is_remembered(file)):
        raise InputError(
            f"{named_by} needs code that you have not run on this machine:\n  {file!r}\n"
            "Read that file and what it imports. If you trust them, add --trust-code, or "
            "trust_code=True in Python."
        )


def file_of_module(module: str) -> str | None:
    """Return the file that importing `module` would run, without importing it or its parents."""
    top, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in rest:
        if not (spec and spec.submodule_search_locations):
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec.origin if spec and spec.has_location else None


def _is_remembered(file: str) -> bool:
    try:
        return json.dumps(file).encode() in (state_folder() / _LIST).read_bytes().splitlines()
    except OSError:
        return False
