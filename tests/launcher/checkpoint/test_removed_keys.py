"""Runs of 0.2.0 that used a key which is gone."""

from pathlib import Path

import pytest

import launcher
from tests.released.v0_2_0.test_runs import RUNS, assert_scores, unpacked  # noqa: F401


@pytest.mark.slow
def test_a_run_with_mosaics_evaluates_and_names_them_when_it_resumes(cli):
    config = Path("runs/coco/config.json")
    config.write_text(config.read_text().replace('"mosaic": 0.0', '"mosaic": 0.5'))
    assert_scores(launcher.evaluate("runs/coco"), RUNS["coco"]["eval"])
    resume = ["run", "detection", "--config", config, "--dir=runs/coco"]
    assert "dataset.mosaic, which is gone" in cli(*resume, status=2).err
    cli(*resume, "--allow-changes")
    cli(*resume)
