"""`run --fork`: a run that begins as another was at one of its checkpoints."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from launcher.assembly.loading import configure_over
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.folder import CONFIG, RunFolder, progress_of
from launcher.checkpoint.fork import Parent, copy_parent, run_folder_of
from launcher.checkpoint.scratch import temporary_folder
from launcher.checkpoint.store import RunStore
from launcher.config.trees import Tree
from launcher.core.errors import Failure, InputError
from launcher.core.paths import place_of
from launcher.distributed.hosts import Hosts
from launcher.distributed.membership import membership
from launcher.models import registry
from launcher.models.base.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class Fork:
    """Where a run comes from. All is empty for one that is no fork.

    Attributes:
        config: The parent's, which lies below the user's at every start.
        lineage: The `run` and the `global_step` of each fork that led here, the last one's last.
        parent: Only at the first start, and only on the chief.
        is_new: Whether this is the first start.
    """

    config: Tree = dataclasses.field(default_factory=dict)
    lineage: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    parent: Parent | None = None
    is_new: bool = False

    def for_manifest(self) -> dict[str, Any]:
        return {"fork": {"config": self.config, "lineage": self.lineage}} if self.lineage else {}

    def shared(self, hosts: Hosts) -> "Fork":
        """Give the chief's fork on every host."""
        config, lineage, is_new = hosts.gather_json([self.config, self.lineage, self.is_new])[0]
        return Fork(config, lineage, self.parent, is_new)


def open_fork(
    name: str, source: str | Path | None, force: bool, store: RunStore, held: contextlib.ExitStack
) -> Fork:
    """Give what the run in `store` was forked from or, if it is new, copy `source` for it.

    The copy lasts at most as long as `held`. Raises `InputError` if `source` cannot be the parent.
    """
    experiment = registry.find(name)
    if membership().rank:  # until the chief tells it, it needs only the keys of its devices
        return Fork(visible_config(experiment, source, store.location))
    if store.holds_a_run() and not force:
        fork = Fork(**store.manifest().get("fork", {}))
        if source and not (fork.lineage and _names(source) & set(fork.lineage[-1]["given_as"])):
            raise InputError(
                f"{store.location}: holds a run that is no fork of {source}. Choose another --dir, "
                "or replace it with --force."
            )
        return fork
    if not source:
        return Fork()
    scratch = held.enter_context(temporary_folder("launcher-fork-"))
    parent = copy_parent(place_of(source, "--fork"), scratch)
    manifest, state = parent.resume_state.manifest, parent.resume_state.state
    if parent.location in _names(store.location):
        raise InputError(f"--fork {source}: is in the fork's own folder. Give another --dir.")
    if registry.short_name(manifest["experiment"]) != registry.short_name(name):
        raise InputError(
            f"--fork {source}: is a run of {manifest['experiment']}. Name that experiment, or take "
            "only its weights with --load."
        )
    link = {
        "run": parent.location,
        "global_step": progress_of(state)["global_step"],
        "given_as": sorted(_names(source)),
    }
    lineage = [*manifest.get("fork", {}).get("lineage", []), link]
    return Fork(_resolved(experiment, parent.config), lineage, parent, is_new=True)


def visible_config(experiment: type[Experiment], source: str | Path | None, location: str) -> Tree:
    """Give the config that a fork in `location` inherits, or {} if this machine cannot see it."""
    readers = {
        location: lambda run: RunFolder(run.path).manifest()["fork"]["config"],
        source: lambda opened: run_folder_of(opened.path).read(CONFIG),
    }
    for given, read in readers.items() if source else ():
        with contextlib.suppress(Failure, KeyError):
            return _resolved(experiment, reading.read(place_of(str(given), "--fork"), read))
    return {}


def _resolved(experiment: type[Experiment], stored: Tree) -> Tree:
    return configure_over(experiment, stored, []).model_dump(mode="json")


def _names(given: str | Path) -> set[str]:
    """Give a place as it was written, and as it reads from any working folder."""
    place = place_of(given, "--fork")
    return {str(place), str(place.resolve() if isinstance(place, Path) else place)}
