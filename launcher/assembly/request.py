"""What the user asked for, from the command line or from Python."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.checkpoint.migrations import upgrade_config_file
from launcher.config.trees import Tree
from launcher.core.environment import local_path, place_of
from launcher.core.errors import InputError

_BUILTIN_DATA = ("photos", "fashion-mnist", "mnist", "cifar10")


@dataclasses.dataclass(frozen=True)
class Request:
    """The flags of a command as given, each under its flag's name."""

    config: str | Path | Mapping[str, Any] | None = None
    set: Sequence[str] = ()
    data: str | Path | Sequence[str | Path] | None = None
    load: str | Path | None = None
    trainer: str | None = None
    gpus: str | Sequence[int] | None = None
    # Only `run` has these.
    fake: bool = False
    dry_run: bool = False
    force: bool = False
    allow_changes: bool = False
    fork: str | Path | None = None
    until_epoch: float | None = None  # a sweep's trial pauses after it; inf for its last rung
    # Only `eval` and `predict` have this.
    tta: bool = False

    @functools.cached_property
    def layers(self) -> list[Tree]:
        """The config layers, lowest first: the file, each --set, then the other flags."""
        # This import is late, so that --help and `status` need not wait for the YAML parser.
        from launcher.config.files import read_assignment, read_config

        given = [self.data] if isinstance(self.data, str | Path) else self.data or ()
        data = [str(each) or " " for each in given]
        for each in data:
            place_of(each, "--data")
        place_of(self.load or "", "--load")
        layers: list[Tree] = []
        if isinstance(self.config, Mapping):
            layers.append(dict(self.config))
        elif self.config is not None:
            layers.append(read_config(local_path(str(self.config), "--config")))
        layers = list(map(upgrade_config_file, layers))
        layers += map(read_assignment, self.set)
        if data and any(each.startswith("dataset.more_paths") for each in self.set):
            raise InputError("--data replaces dataset.more_paths. Repeat --data in its place.")
        if names := [each for each in data if each in _BUILTIN_DATA and not Path(each).exists()]:
            if data[1:]:
                raise InputError(
                    f"--data {names[0]}: built-in data cannot be joined. Give it alone."
                )
            layers.append({"dataset": {"name": names[0]}})
        elif data:
            more = {"more_paths": data[1:]} if data[1:] else {}
            layers.append({"dataset": {"path": data[0]} | more})
        if self.trainer:
            layers.append(read_assignment(f"trainer.type={self.trainer}", "--trainer"))
        gpus = self.gpu_ids()
        if gpus is not None:
            layers.append({"trainer": {"num_gpus": len(gpus)}})
        return layers

    def gpu_ids(self) -> tuple[int, ...] | None:
        """Return the GPU numbers of --gpus, or None without the flag."""
        if self.gpus is None:
            return None
        if isinstance(self.gpus, str):
            words = re.findall(r"[^,\s]+", self.gpus)
        else:
            words = [str(gpu) for gpu in self.gpus]
        ids = tuple(int(word) for word in words if word.isascii() and word.isdigit())
        if len(set(ids)) < len(words):
            raise InputError(f"--gpus {self.gpus}: should be distinct GPU numbers, such as 0,1.")
        return ids
