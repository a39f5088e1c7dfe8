"""Fingerprints of a user's experiment, so that a run notices when its source is edited."""

import argparse
import ast
import contextlib
import copy
import dis
import functools
import importlib.util
import inspect
import numbers
import sys
import sysconfig
import textwrap
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pydantic

from launcher.core.arrays import digest
from launcher.models.registry import file_of_module

_OURS = ("launcher", "tensorpack", "builtins", "abc", "typing")
_IN_MEMORY = "live-"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_PLAIN = (numbers.Number, np.generic, str, bytes, range, PurePath, types.NoneType)
_MUTATORS = {"add", "append", "clear", "extend", "pop", "setdefault", "update"}
_LARGEST_ARRAY = 1 << 20  # elements; a larger one is data, which has its own fingerprint


def is_built_in(experiment: type) -> bool:
    """Return whether none of the class's code is a user's."""
    return not _own_classes(experiment)


def source_fingerprint(experiment: type, recorded: str | None = None) -> str | None:
    """Return a digest of an experiment's source, or None if the experiment is built in.

    It covers each of the user's classes in the ancestry, with what they name in their own files.
    Comments, layout and the rest of those files do not count. A class that is no top-level
    statement of a file, as in a notebook, is read from memory.

    Args:
        experiment: The class.
        recorded: What a run has recorded. It is returned if it fits in either way, so that a class
            may move from a notebook into a file.
    """
    if not (classes := _own_classes(experiment)):
        return None
    definitions = [_definitions(cls) for cls in classes]
    of_files = digest(*(line for lines in definitions for line in lines))
    is_in_files = all(lines not in ([], [cls.__name__]) for cls, lines in zip(classes, definitions))
    if recorded == of_files or (is_in_files and not (recorded or "").startswith(_IN_MEMORY)):
        return of_files
    in_memory = _IN_MEMORY + digest(*describe(classes))
    return of_files if is_in_files and in_memory != recorded else in_memory


def file_fingerprints(experiment: type) -> dict[str, str]:
    """Return a digest of each part of the user's project that an experiment depends on.

    A file that it imports, directly or not, counts whole, under a name such as `lib/layers.py`.
    Under a class's own name stands all that its file does to the names that the class uses.
    Comments, layout and `if __name__ == "__main__":` do not count, nor do installed libraries.
    """
    found: dict[str, str] = {}
    for cls in _own_classes(experiment):
        home, package = sys.modules.get(cls.__module__), cls.__module__.partition(".")[0]
        file = getattr(home, "__file__", None)
        if used := _used_by(cls.__name__, _statements(file)):
            found[cls.__name__] = digest(*map(ast.unparse, used))
        waiting = _imports(used, getattr(home, "__package__", "")) if used else modules_used(cls)
        seen = set()
        while waiting:
            seen.add(name := waiting.pop())
            if (path := _project_file(name, package)) and path != file:
                statements, is_package = _statements(path), path.endswith("__init__.py")
                label = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
                found[label] = digest(*map(ast.unparse, statements))
                waiting |= _imports(statements, name if is_package else name.rpartition(".")[0])
                waiting -= seen
    return dict(sorted(found.items()))


def edits(experiment: type, source: str | None, files: Mapping[str, str] | None) -> list[str]:
    """Name the classes and the files whose code differs from a run's two recorded fingerprints."""
    now = file_fingerprints(experiment) if files else {}
    edited = [name for name, recorded in (files or {}).items() if now.get(name) != recorded]
    if source != source_fingerprint(experiment, source) and not edited:
        edited.append(experiment.__name__)
    return edited


def _statements(file: str | None) -> list[ast.stmt]:
    try:
        body = ast.parse(Path(file or "").read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []
    return [statement for statement in body if not _is_guarded(statement)]


def _used_by(class_name: str, statements: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that define the class, or bind or change a name that it needs."""
    if not any(isinstance(s, ast.ClassDef) and s.name == class_name for s in statements):
        return []
    parts: list[ast.stmt] = []
    libraries = set()  # A call into one, such as launcher.run, is the script's own work.
    for statement in statements:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            parts.append(statement)
            continue
        for alias in statement.names:
            parts.append(part := copy.copy(statement))
            part.names = [alias]
            if not any(_project_file(name, "") for name in _imports([part], "")):
                libraries |= _bound_by(part)
    wanted, used = {class_name, "*"}, set[ast.stmt]()
    while new := {
        part
        for part in parts
        if part not in used and (_bound_by(part) | _changed_by(part) - libraries) & wanted
    }:
        used |= new
        wanted |= {name for part in new for name in _names_in(part)}
    return [part for part in parts if part in used]


def _imports(statements: list[ast.stmt], package: str | None) -> set[str]:
    """Name each module that `statements` may import, with its parents."""
    names = []
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}


def _project_file(module: str, own_package: str) -> str | None:
    """Return the source file of a module of the user's, without importing anything."""
    top = module.partition(".")[0]
    if top in (*_OURS, "__main__") or not (file := file_of_module(module) or "").endswith(".py"):
        return None
    path = Path(file)
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    is_library = is_installed or path.is_relative_to(sysconfig.get_path("stdlib"))
    return file if top == own_package or not is_library else None


def _own_classes(experiment: type) -> list[type]:
    return [cls for cls in experiment.__mro__ if cls.__module__.partition(".")[0] not in _OURS]


def _definitions(cls: type) -> list[str]:
    """Return the top-level statements that define `cls` and, in turn, all that it names."""
    try:
        statements = ast.parse(inspect.getsource(sys.modules[cls.__module__])).body
    except (KeyError, OSError, TypeError, SyntaxError):  # typed at a prompt
        return [cls.__name__]
    wanted: set[str] = {cls.__name__}
    used: set[ast.stmt] = set()
    while True:
        new = {statement for statement in statements if _defined_by(statement) & wanted} - used
        if not new:
            return [ast.unparse(statement) for statement in statements if statement in used]
        used |= new
        for statement in new:
            wanted |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return set()
    return {
        node.id
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def _is_guarded(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in _names_in(statement.test)


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, _DEFINITIONS):
            names.add(node.name)
    return names


def _changed_by(statement: ast.stmt) -> set[str]:
    """Return `x` for each `x.method(...)` whose result is unused, `x.y = ...` and `x[y] = ...`."""
    names = set()
    for node in () if isinstance(statement, _DEFINITIONS) else ast.walk(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            target = node.value.func
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = node
        else:
            continue
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
            if isinstance(target, ast.Name):
                names.add(target.id)
    return names


def describe(classes: Sequence[type]) -> list[str]:
    """Return lines that change when `classes`, or what they use of their own modules, is edited."""
    reader = _ObjectReader({cls.__module__ for cls in classes})
    return [line for cls in classes for line in reader.lines(cls)]


def modules_used(cls: type) -> set[str]:
    """Name the other modules that `cls`, or what it uses of its own module, refers to."""
    reader = _ObjectReader({cls.__module__})
    list(reader.lines(cls))
    return reader.other_modules


class _ObjectReader:
    def __init__(self, modules: set[str]) -> None:
        self._modules = modules
        self.other_modules: set[str] = set()
        self._seen: dict[int, Any] = {}  # the values keep the ids from being used again

    def lines(self, value: Any) -> Iterator[str]:
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, tuple) or id(value) not in self._seen:  # equal tuples may be one
            self._seen[id(value)] = value
            yield from self._parts(value)

    def _parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, type) and value.__module__ in self._modules:
            yield from self._class(value)
        elif inspect.isfunction(value) and inspect.unwrap(value).__module__ in self._modules:
            yield from self._function(inspect.unwrap(value))
        elif isinstance(value, np.ndarray):
            is_small = value.size <= _LARGEST_ARRAY and not value.dtype.hasobject
            yield digest(value) if is_small else str(value.shape)
        elif isinstance(value, set | frozenset):
            yield from sorted(repr(item) for item in value if isinstance(item, _PLAIN))
        elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            self.other_modules.add(str(value.__module__))
            yield value.__qualname__
        else:
            for part in self._contents(value):
                yield from self.lines(part)

    def _contents(self, value: Any) -> Sequence[Any]:
        if isinstance(value, dict):
            return [part for item in value.items() for part in item]
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        is_own = type(value).__module__ in self._modules and not callable(value)
        if is_own or isinstance(value, types.SimpleNamespace | argparse.Namespace):
            return [type(value), getattr(value, "__dict__", None)]
        # A static method, a tf.function or a cache; a cached property; a KerasModel.
        wrapped = [inspect.getattr_static(value, name, None) for name in ("func", "_build")]
        if callable(value) or isinstance(value, classmethod):
            wrapped.append(getattr(value, "__wrapped__", None))
        return [type(value), *filter(callable, wrapped)]

    def _class(self, cls: type) -> Iterator[str]:
        yield cls.__name__
        members = dict(vars(cls))
        if issubclass(cls, pydantic.BaseModel):  # its values are in the config
            members = {name: found for name, found in members.items() if "model_" not in name}
        for name, member in sorted(members.items()):
            if inspect.isfunction(member) or not name.startswith(("__", "_abc", "_api")):
                yield name
                yield from self.lines(member)
        for base in cls.__bases__:
            yield from self.lines(base)

    def _function(self, function: types.FunctionType) -> Iterator[str]:
        code, changed = function.__code__, set[str]()
        if tree := _syntax_tree(function):
            changed = _changed_in(tree)
            yield ast.unparse(tree)
        else:
            yield from (repr(part) for found in _codes(code) for part in _instructions(found))
        scope = dict(function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not yet assigned
                scope[name] = cell.cell_contents
        for name in sorted({*_globals_read(code), *code.co_freevars} - changed):
            if inspect.ismodule(scope.get(name)):
                self.other_modules.add(scope[name].__name__)
            elif name in scope:
                yield from self.lines(scope[name])
        yield from self.lines([function.__defaults__, function.__kwdefaults__])


def _syntax_tree(function: types.FunctionType) -> ast.AST | None:
    """Return a function's source, which IPython keeps for each cell. Plain `exec` keeps none."""
    with contextlib.suppress(OSError, SyntaxError):
        if function.__name__ != "<lambda>":
            return ast.parse(textwrap.dedent(inspect.getsource(function)))
    return None


def _changed_in(tree: ast.AST) -> set[str]:
    """Return the names that a function writes to, such as a log. Their values are not code."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            names.update(node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name):
            writes = isinstance(node.ctx, ast.Store) or getattr(node, "attr", None) in _MUTATORS
            names.update([node.value.id] if writes else [])
    return names


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _codes(constant)


def _globals_read(code: types.CodeType) -> set[str]:
    steps = (step for found in _codes(code) for step in dis.get_instructions(found))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _instructions(code: types.CodeType) -> list[Any]:
    constants = [found for found in code.co_consts if not inspect.iscode(found)]
    ordered = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
    return [code.co_code, code.co_names, ordered]
