"""Describing a class that no file defines, such as a notebook's, from its objects in memory."""

import argparse
import ast
import contextlib
import dis
import functools
import inspect
import numbers
import textwrap
import types
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import pydantic

from launcher.core.arrays import digest

_PLAIN = (numbers.Number, np.generic, str, bytes, range, PurePath, types.NoneType)
_MUTATORS = {"add", "append", "clear", "extend", "pop", "setdefault", "update"}
_LARGEST_ARRAY = 1 << 20  # elements; a larger one is data, which has its own fingerprint


def describe(classes: Sequence[type]) -> list[str]:
    """Give lines that change when `classes`, or what they use of their own modules, is edited."""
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
    """Give a function's source, which IPython keeps for each cell. Plain `exec` keeps none."""
    with contextlib.suppress(OSError, SyntaxError):
        if function.__name__ != "<lambda>":
            return ast.parse(textwrap.dedent(inspect.getsource(function)))
    return None


def _changed_in(tree: ast.AST) -> set[str]:
    """Give the names that a function writes to, such as a log. Their values are not code."""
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
