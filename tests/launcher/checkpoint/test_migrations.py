"""What earlier releases stored becomes today's records, and stays so on a second pass."""

import json
from pathlib import Path

import pytest

from launcher.checkpoint import migrations
from launcher.checkpoint.checkpoints import Checkpoints
from launcher.checkpoint.folder import RunFolder
from tests.support import unpack_released

CONSTANT, COSINE = ({"type": kind, "warmup": 0} for kind in ("constant", "cosine"))


def test_every_released_config_and_manifest_is_upgraded_once_and_for_all():
    for name in unpack_released():
        folder = RunFolder(Path("runs", name))
        config, manifest = folder.config(), folder.manifest()
        assert migrations.upgrade_config(config) == config
        assert migrations.upgrade_manifest(manifest.stored(), config) == manifest


def test_a_checkpoint_compares_with_the_run_that_saved_it():
    for name in unpack_released():
        folder = RunFolder(Path("runs", name))
        made_under = Checkpoints(folder.path).newest().state.made_under
        assert made_under.scores_compare_with(folder.manifest(), folder.config()), name


def test_a_mask_run_of_the_first_release_keeps_reading_indices():
    unpack_released()
    implied = RunFolder(Path("runs/segmentation")).manifest().implied["dataset"]
    kept = {"mask_values": "index", "first_label": 0, "use_ignore_label": False}
    assert kept.items() <= implied.items()


@pytest.mark.parametrize(
    ("rate", "schedule", "phases", "expected"),
    [
        (0.001, CONSTANT, [], [None]),
        (0.001, COSINE, [], [0.001]),
        (None, COSINE, [], [0.001]),
        (0.001, CONSTANT, [None, 0.001, 0.5], [None, None, None, 0.5]),
        (0.001, COSINE, [None, 0.5], [None, 0.001, 0.5]),
        (0.02, CONSTANT, [None, 0.001], [0.02, None, 0.001]),
    ],
)
def test_the_default_rate_of_a_custom_optimiser_becomes_null_or_explicit(
    rate, schedule, phases, expected
):
    unpack_released()
    manifest = RunFolder(Path("runs/own-rate")).manifest()
    trainer = {"schedule": schedule, "phases": [{"learning_rate": given} for given in phases]}
    config = {"model": {"learning_rate": rate}, "trainer": trainer}
    upgraded = migrations.upgrade_custom_rates(manifest, config, 0.001)
    sections = [upgraded["model"], *upgraded["trainer"]["phases"]]
    assert [section["learning_rate"] for section in sections] == expected
    assert migrations.upgrade_custom_rates(manifest, upgraded, 0.001) == upgraded


def test_a_renamed_layer_does_not_get_the_weights_of_a_numbered_one():
    arrays = {"block_1/W": 1, "optimizer/m/block_1/W": 2}
    assert migrations.upgrade_numbered_names(arrays, ["block/W", "optimizer/m/block/W"]) == arrays


def test_a_config_file_may_still_have_the_key_reader_version(cli):
    Path("config.json").write_text(json.dumps({"dataset": {"reader_version": 2, "limit_val": 7}}))
    assert "limit_val: 7" in cli("config", "vqvae", "--config", "config.json").out
