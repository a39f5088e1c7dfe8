"""MLflow, through its tracking client."""

import os
import re

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from launcher.callbacks.trackers.base import About, Point
from launcher.checkpoint.names import PICTURES
from launcher.config.trees import flatten
from launcher.core.arrays import digest

_ID, _LAST_STEP = "launcher.run_id", "launcher.last_step"  # tags
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_NAME, _LONGEST_VALUE = 237, 6000  # A name's 250 must also hold now. and a digest.


class MLflowTracker:
    """Follows `Tracker`.

    A tag says how far the run has been sent. If a kill comes before the tag, the same points are
    sent again with the same times, and the server keeps one of each.
    """

    def open(self, about: About) -> int:
        self._client = client = MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or about["experiment"]
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        runs = client.search_runs([experiment], f"tags.`{_ID}` = '{about['id']}'")
        tags = {_ID: about["id"]}
        run = runs[0] if runs else client.create_run(experiment, tags=tags, run_name=about["name"])
        self._id, self._scores = run.info.run_id, run.data.metrics
        client.update_run(self._id, "RUNNING")

        config = flatten(about["config"])
        given = {_name(key): str(value)[:_LONGEST_VALUE] for key, value in config.items()}
        params, tags = run.data.params, run.data.tags
        # A parameter can never change, so a later value becomes a tag.
        changed = [
            RunTag(f"now.{key}", value)
            for key, value in given.items()
            if tags.get(f"now.{key}", params.get(key, value)) != value
        ]
        new = [Param(key, value) for key, value in given.items() if key not in params]
        client.log_batch(self._id, params=new, tags=changed, synchronous=True)
        return int(tags.get(_LAST_STEP, 0))

    def log(self, points: list[Point]) -> str | None:
        metrics = [
            Metric(_name(name), value, round(1000 * point["time"]), point["step"])
            for point in points
            for name, value in point["values"].items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)
        left_out = None
        try:
            self._log_pictures(points)
        except Exception:  # the store of artifacts may be any service, with errors of its own
            self._client.get_run(self._id)  # raises if the server is down, so all is sent again
            try:
                self._log_pictures(points)
            except Exception as error:
                left_out = f"pictures, which its artifact store refuses ({type(error).__name__})"
        self._client.set_tag(self._id, _LAST_STEP, points[-1]["step"], synchronous=True)
        return left_out

    def close(self, state: str, scores: dict[str, float]) -> None:
        # MLflow shows the value with the highest step, so a score that changes takes the next.
        for name, value in ((_name(name), value) for name, value in scores.items()):
            if self._scores.get(name) != value:
                step = len(self._client.get_metric_history(self._id, name))
                self._client.log_metric(self._id, name, value, step=step, synchronous=True)
        self._client.set_terminated(self._id, _STATUS[state])

    def _log_pictures(self, points: list[Point]) -> None:
        for point in points:
            for path in point["pictures"].values():
                self._client.log_artifact(self._id, path, PICTURES)


def _name(name: str) -> str:
    """Return a name that MLflow accepts: it takes few signs, and only a normalised path.

    A name that had to change ends in a digest of the original, so that no two become one.
    """
    parts = re.sub(r"[^\w./ -]", "_", name)[:_LONGEST_NAME].split("/")
    accepted = "/".join(part if part.strip(".") else "_" for part in parts)
    return name if accepted == name else f"{accepted}-{digest(name)[:8]}"
