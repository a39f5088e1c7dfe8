"""Refuses ambiguous data, except to a run that has already been started on it."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.config.schema import DatasetSettings
from launcher.core.console import log
from launcher.core.errors import InputError, listing

_are_settled = contextvars.ContextVar("are_settled", default=False)
_labels_matter = contextvars.ContextVar("labels_matter", default=True)


@contextlib.contextmanager
def _set(flag: contextvars.ContextVar[bool], is_so: bool) -> Iterator[None]:
    token = flag.set(is_so)
    try:
        yield
    finally:
        flag.reset(token)


def settled(is_so: bool) -> contextlib.AbstractContextManager[None]:
    """If `is_so`, read data in the block as a started run does: it keeps the default reading."""
    return _set(_are_settled, is_so)


def labels_matter(is_so: bool) -> contextlib.AbstractContextManager[None]:
    """Unless `is_so`, ask nothing about labels in the block: the model has classes, or no need."""
    return _set(_labels_matter, is_so)


def task_is_open() -> bool:
    """Return whether the labels may still decide what a model learns."""
    return _labels_matter.get() and not _are_settled.get()


def ask(question: str) -> None:
    """Raise `InputError` with the cause and the key that settles it. A started run only warns."""
    if not _are_settled.get():
        raise InputError(question)
    log.warning("%s", question)


def ask_about_labels(question: str) -> None:
    """Do as `ask` does, if the labels matter."""
    if _labels_matter.get():
        ask(question)


def missing(dataset: DatasetSettings, what: str, details: str = "") -> None:
    """Refuse data that lacks something that it names, unless dataset.accept_missing is set."""
    if dataset.accept_missing:
        log.info("%s The data is used without (dataset.accept_missing).%s", what, details)
    else:
        ask(f"{what} Correct that, or set dataset.accept_missing=true to go on without.{details}")


def missing_images(dataset: DatasetSettings, source: Path, names: Sequence[str]) -> None:
    """Do as `missing` does, if any of the images that `source` annotates or lists are missing."""
    if names:
        missing(dataset, f"{source}: {len(names):,} of its images are missing.", listing(names, 8))
