"""Taking an experiment's class from a script without a guard, and not running the script."""

import ast

_LAUNCHING = {"run", "evaluate", "load"}
_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def definitions_for(class_name: str, script: ast.Module) -> ast.Module | None:
    """Give the part of `script` that the class needs, if the script calls `run` or `evaluate`.

    Gives None for a file that does so only under `if __name__ == "__main__":`, or not at all.
    """
    statements = [statement for statement in script.body if not is_guarded(statement)]
    launching = _launching_statements(statements)
    if not launching:
        return None
    others = [statement for statement in statements if statement not in launching]
    imports = [statement for statement in others if _contains(statement, _IMPORTS)]
    imports = [statement for statement in imports if not isinstance(statement, _DEFINITIONS)]
    modules = {name for statement in imports for name in bound_by(statement)}
    class_line = max((found.lineno for found in others if class_name in bound_by(found)), default=0)
    kept, needed = set(imports), {class_name, "sys"}

    def is_needed(statement: ast.stmt) -> bool:
        changed = changed_by(statement)
        if statement.lineno > class_line:  # a call into a module there is the script's own work
            changed -= modules
        return bool((bound_by(statement) | changed) & needed)

    while new := {found for found in others if found not in kept and is_needed(found)}:
        kept |= new
        needed |= {name for statement in new for name in names_in(statement)}
    return ast.Module([statement for statement in others if statement in kept], [])


def is_guarded(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in names_in(statement.test)


def _launching_statements(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Give the statements that call `run` or `evaluate`, also through the file's functions."""
    functions = set()
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            packages = (
                alias.asname or alias.name for alias in node.names if alias.name == "launcher"
            )
            functions |= {f"{package}.{name}" for package in packages for name in _LAUNCHING}
        elif isinstance(node, ast.ImportFrom) and node.module == "launcher":
            functions |= {a.asname or a.name for a in node.names if a.name in _LAUNCHING}

    def launches(statement: ast.stmt) -> bool:
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        return any(ast.unparse(call.func) in functions for call in calls)

    own = [statement for statement in statements if isinstance(statement, ast.FunctionDef)]
    while new := {function.name for function in own if launches(function)} - functions:
        functions |= new
    return [
        found for found in statements if not isinstance(found, _DEFINITIONS) and launches(found)
    ]


def _contains(statement: ast.stmt, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(node, kinds) for node in ast.walk(statement))


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def bound_by(statement: ast.stmt) -> set[str]:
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


def changed_by(statement: ast.stmt) -> set[str]:
    """Give `x` for each `x.method(...)` whose result is unused, `x.y = ...` and `x[y] = ...`."""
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
