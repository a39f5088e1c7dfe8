"""`run --fork`: a run that begins as another was at one of its checkpoints."""

import contextlib
import dataclasses
from pathlib import Path

from launcher.assembly.loading import configure_over
from launcher.assembly.request import Request
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.fork import copy_parent, run_folder_of
from launcher.checkpoint.records import Manifest
from launcher.checkpoint.store import ResumeState, RunStore
from launcher.config.trees import Tree
from launcher.core.errors import Failure, InputError
from launcher.core.files import temporary_folder
from launcher.core.paths import place_of
from launcher.distributed.hosts import membership
from launcher.models import registry
from launcher.models.base.experiment import Experiment


def fork_parent(
    name: str, request: Request, store: RunStore, held: contextlib.ExitStack
) -> ResumeState | None:
    """Return what a new fork resumes from. None for any other start, and on hosts but the chief.

    The copied files last as long as `held`. Raises `InputError` if --fork cannot be the parent.
    """
    if not (source := request.fork) or membership().rank:
        return None
    if not request.force and (manifest := store.manifest()):
        if not (manifest.fork and _names(source) & set(manifest.fork.lineage[-1].given_as)):
            raise InputError(
                f"The run in {store.location} was not forked from {source}. Choose another --dir, "
                "or replace it with --force."
            )
        return None
    scratch = held.enter_context(temporary_folder("launcher-fork-"))
    parent = copy_parent(place_of(source, "--fork"), sorted(_names(source)), scratch)
    manifest = parent.manifest
    assert manifest and manifest.fork
    if manifest.fork.lineage[-1].run in _names(store.location):
        raise InputError(f"--fork {source}: is in the fork's own folder. Give another --dir.")
    if registry.short_name(manifest.experiment) != registry.short_name(name):
        raise InputError(
            f"--fork {source}: is a run of {manifest.experiment}. Name that experiment, or take "
            "only its weights with --load."
        )
    config = _resolved(registry.find(name), parent.config)
    manifest = manifest.replace(fork=manifest.fork.replace(config=config))
    return dataclasses.replace(parent, manifest=manifest, config=config)


def inherited_config(
    experiment: type[Experiment], request: Request, store: RunStore, parent: ResumeState | None
) -> Tree:
    """Return the parent's config of a fork, as far as this host can see it, or else {}."""
    if membership().rank:
        return visible_config(experiment, request.fork, store.location)
    if parent:
        return parent.config
    return {} if request.force else _config_of_origin(store.manifest())


def visible_config(experiment: type[Experiment], source: str | Path | None, location: str) -> Tree:
    """Give the config that a fork in `location` inherits, or {} if this machine cannot see it."""
    readers = {
        location: lambda run: _config_of_origin(RunFolder(run.path).manifest()),
        source: lambda opened: run_folder_of(opened.path).config(),
    }
    for given, read in readers.items() if source else ():
        with contextlib.suppress(Failure):
            if config := reading.read(place_of(str(given), "--fork"), read):
                return _resolved(experiment, config)
    return {}


def _config_of_origin(manifest: Manifest | None) -> Tree:
    return manifest.fork.config if manifest and manifest.fork else {}


def _resolved(experiment: type[Experiment], stored: Tree) -> Tree:
    return configure_over(experiment, stored, []).model_dump(mode="json")


def _names(given: str | Path) -> set[str]:
    """Give a place as it was written, and as it reads from any working folder."""
    place = place_of(given, "--fork")
    return {str(place), str(place.resolve() if isinstance(place, Path) else place)}
