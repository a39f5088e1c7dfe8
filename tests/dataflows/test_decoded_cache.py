"""dataset.cache."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from launcher import InputError
from launcher.dataflows.datasets.opening import open_dataset
from launcher.dataflows.datasets.sources import decoded_cache, file_index
from launcher.dataflows.examples import LABEL
from tests.harness.compare_runs import differences
from tests.support import class_folders, picture, save_image, sets, tiny_config, toy, write_config


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LAUNCHER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(file_index, "_SETTLED_SECONDS", 0)
    return tmp_path / "cache/decoded"


@pytest.fixture
def files():
    """Colour and grey images whose pixels are constant in blocks of 2x2."""
    paths = []
    for number in range(9):
        size = (16, 20 + number) if number % 3 else (5, 6)
        small = picture(number, size, channels=1 if number == 4 else 3)
        paths.append(save_image(f"data/a/{number}.png", small.repeat(2, 0).repeat(2, 1)))
    return paths


def filled(setting):
    split = decoded_cache.cached(open_dataset(Path("data"), LABEL).train, setting)
    split.image_source.fill()
    return split


def assert_holds(split, files, halved=False):
    for index, path in enumerate(files):
        wanted = np.atleast_3d(Image.open(path))
        step = 2 if halved and len(wanted) > 16 else 1
        assert np.array_equal(split.image(index), wanted[::step, ::step])


@pytest.mark.parametrize("setting", [True, 16])
def test_the_cache_gives_the_pixels_without_the_files_and_is_built_once(setting, files, capfd):
    assert_holds(
        decoded_cache.cached(open_dataset(Path("data"), LABEL).train, setting), files, setting == 16
    )
    filled(setting)
    assert "Caching 9 decoded images" in capfd.readouterr().err
    split = filled(setting)
    assert capfd.readouterr().err == ""
    Path("data").rename("gone")
    assert_holds(split, [Path("gone", *path.parts[1:]) for path in files], setting == 16)


def test_an_edit_of_the_same_size_rebuilds_it_in_place(files, cache):
    bmp = save_image("data/a/9.bmp", picture(1))
    before = filled(True)
    save_image(bmp, picture(2))
    assert_holds(filled(True), [*files, bmp])
    assert np.array_equal(before.image(9), picture(1))
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("pixels", lambda content: content[:-5000]),
        ("pixels", lambda content: content + b"half a block"),
        ("index", lambda content: content[:-45]),
        ("index", lambda content: content[:70] + b"\x7f" + content[71:]),
        ("index", lambda content: b""),
    ],
)
def test_a_cache_that_was_cut_short_is_completed(name, damage, files, cache):
    filled(True)
    (path,) = cache.glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    assert_holds(filled(True), files)


def swap_height_and_width(content):
    rows = np.frombuffer(content, np.int64).reshape(9, -1).copy()
    rows[1, 1:3] = rows[1, 2:0:-1]
    return rows.tobytes()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("pixels", lambda content: content[:5000] + bytes(4096) + content[9096:]),
        ("pixels", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
        ("index", swap_height_and_width),
    ],
)
def test_damage_changes_no_pixel_and_the_next_start_repairs_it(name, damage, files, cache, capfd):
    filled(True)
    (path,) = cache.glob(f"*/{name}")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert_holds(filled(True), files)
    assert capfd.readouterr().err.count("is damaged") == 1
    filled(True)
    assert path.read_bytes() == whole


def test_an_unreadable_image_is_reported_when_it_is_asked_for(files):
    files[2].write_bytes(b"not an image")
    split = filled(True)
    with pytest.raises(InputError, match="2.png"):
        split.image(2)
    assert np.array_equal(split.image(3), Image.open(files[3]))


def test_a_cache_that_cannot_fit_is_refused_at_once(files, cache, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="dataset.cache needs about .* LAUNCHER_CACHE"):
        filled(True)
    assert [path.stat().st_size for path in cache.glob("*/pixels")] == [0]


def die_in_the_third_block():
    decoded_cache._BLOCK_BYTES, file_index._SETTLED_SECONDS = 3000, 0
    synced, fsync = [], os.fsync

    def counted(descriptor):
        synced.append(descriptor)
        if len(synced) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    os.fsync = counted


@pytest.mark.slow
def test_a_build_that_is_killed_resumes_and_two_runs_share_the_result(cli, spawn, cache):
    config = tiny_config("resnet", dataset={"cache": True, "augmentation": "resized-crop"})
    command = ["run", "resnet", "--config", write_config(config)]
    command += ["--data", class_folders("data", count=20)]
    cli(*command, "--dry-run")
    assert not cache.exists()
    assert spawn(*command, "--dir", "run", first=die_in_the_third_block).wait() == -9
    both = [spawn(*command, "--dir", folder) for folder in ("run", "other")]
    assert [process.wait() for process in both] == [0, 0]
    said = "".join(process.output for process in both)
    assert said.count("Caching") == said.count("Caching 28 decoded") == 1
    assert differences(Path("run"), Path("other")) == []
    # These files are lossless, so the cache changes no pixel.
    cli(*command, "--dir", "plain", *sets("dataset.cache=false"))
    assert differences(Path("run"), Path("plain")) == []
    assert "dataset.cache" in cli(*command, "--dir", "run", *sets("dataset.cache=16"), status=2).err


def test_images_with_masks_are_cached_at_full_size_only(cli, cache):
    for number in range(10):
        save_image(f"data/images/{number}.png", picture(number, (32, 32)))
        save_image(f"data/masks/{number}.png", picture(number, (32, 32), 1) // 128)
    config = write_config(tiny_config("segmentation", trainer={"max_epochs": 1}))
    command = ["run", "segmentation", "--config", config, "--data", "data"]
    cli(*command, "--dir", "cached", *sets("dataset.cache=true"))
    cli(*command, "--dir", "plain")
    assert differences(Path("cached"), Path("plain")) == []
    assert [path.stat().st_size for path in cache.glob("*/pixels")] == [9 * 32 * 32 * 3]
    assert "set it to true" in cli(*command, *sets("dataset.cache=64"), status=2).err


def test_a_cache_of_nothing_is_named(cli):
    assert "dataset.cache has no effect" in cli(*toy("Linear", "dataset.cache=true")).err


@pytest.mark.parametrize("value", ["8", "256.5", "big"])
def test_another_value_is_refused_with_those_that_work(value, cli):
    said = cli("config", "resnet", *sets(f"dataset.cache={value}"), status=2).err
    assert "dataset.cache" in said
    assert "false, true, or a short side" in said
