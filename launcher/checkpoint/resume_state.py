"""What earlier starts left in the run folder."""

import dataclasses
import json
from typing import Any

from launcher.checkpoint import provenance
from launcher.core.arrays import Weights, digest
from launcher.distributed.hosts import Hosts


@dataclasses.dataclass(frozen=True)
class ResumeState:
    """The manifest, the config and the checkpoint to resume from. All are empty for a new run."""

    manifest: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    arrays: Weights = dataclasses.field(default_factory=dict)
    run_id: str = ""  # which a run has even before its first checkpoint

    def facts(self) -> dict[str, Any]:
        """Give what the checkpoint was trained under."""
        return provenance.facts_of(self.state, self.manifest, self.config)

    def shared(self, hosts: Hosts) -> "ResumeState":
        """Give the chief's resume state on every host. The others never touch the run's store."""
        if hosts.count == 1:
            return self
        manifest, config, state = hosts.gather_json([self.manifest, self.config, self.state])[0]
        return ResumeState(manifest, config, state, hosts.broadcast(self.arrays), self.run_id)


def run_id_of(manifest: dict[str, Any]) -> str:
    """Give the id by which trackers know a run. Format 1 stored none."""
    return manifest.get("run_id") or digest(json.dumps(manifest.get("starts", [])[:1]))
