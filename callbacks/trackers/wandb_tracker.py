"""Weights & Biases, online or in its offline mode."""

import os
import shutil
from pathlib import Path

import wandb

from launcher.callbacks.trackers.base import About, Point

# These would describe the sending process, and not the run.
_SETTINGS = {"console": "off", "x_disable_meta": True, "x_disable_stats": True, "disable_git": True}


class WandbTracker:
    """Follows `Tracker`.

    Online, W&B says where a resumed run stands. Offline it cannot resume, so each start writes the
    whole run again, in place of the folders of earlier starts.
    """

    def open(self, about: About) -> int:
        self._run = run = wandb.init(
            id=about["id"],
            name=about["name"],
            project=os.environ.get("WANDB_PROJECT") or about["experiment"],
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings.model_validate(_SETTINGS),
        )
        run.config.update(about["config"], allow_val_change=True)
        if not run.offline:
            return max(run.step - 1, 0)
        own = Path(run.settings.sync_dir)
        for folder in own.parent.glob("offline-run-*"):
            if folder != own and about["id"] in folder.name.split("-"):
                shutil.rmtree(folder)
        return 0

    def log(self, points: list[Point]) -> None:
        for point in points:
            pictures = {name: wandb.Image(path) for name, path in point["pictures"].items()}
            self._run.log(point["values"] | pictures, step=point["step"], commit=True)

    def close(self, state: str, scores: dict[str, float]) -> None:
        self._run.summary.update(scores | {"state": state})
        self._run.finish(exit_code=int(state == "failed"))
