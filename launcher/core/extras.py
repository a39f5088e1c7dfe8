"""The optional dependencies, and the error that names the one to install."""

import importlib.util

from launcher.core.errors import InputError


def missing_extra(extra: str, module: str, subject: str) -> InputError:
    """Return the error for `subject`, a flag, a key or a file, which needs `module`."""
    return InputError(
        f"{subject}: needs {module}. Install it: pip install 'tensorpack-launcher[{extra}]'"
    )


def require_extra(extra: str, module: str, subject: str) -> None:
    """Raise `missing_extra` unless `module` is installed. It is not imported."""
    spec = importlib.util.find_spec(module)
    if not (spec and spec.origin):  # A mere folder, such as W&B's wandb/, has no origin.
        raise missing_extra(extra, module, subject)
