"""A fingerprint of a user's experiment, so that a run notices when its source is edited."""

import ast
import inspect
import sys

from launcher.core.arrays import digest
from launcher.models.base.live_source import describe

_OURS = ("launcher", "tensorpack", "builtins", "abc")
_IN_MEMORY = "live-"


def is_built_in(experiment: type) -> bool:
    """Tell whether none of the class's code is a user's."""
    return not _own_classes(experiment)


def source_fingerprint(experiment: type, recorded: str | None = None) -> str | None:
    """Return a digest of an experiment's source, or None if the experiment is built in.

    It covers each of the user's classes in the ancestry, with what they name in their own files.
    Comments, layout and the rest of those files do not count, nor does a function from another
    file. A class that is no top-level statement of a file, as in a notebook, is read from memory.

    Args:
        experiment: The class.
        recorded: What a run has recorded. It is returned if it fits in either way, so that a class
            may move from a notebook into a file, and a run of release 0.1.0 stays valid.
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
