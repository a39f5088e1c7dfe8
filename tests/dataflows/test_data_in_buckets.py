"""Data in a bucket reads as its local copy does, and is fetched only as far as it is needed."""

import io
import os
import re
import shutil
import signal
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from launcher.config.schema import BoxDataset, DatasetSettings, MaskDataset
from launcher.core.errors import InputError
from launcher.core.object_cache import ObjectCache
from launcher.core.objects import OBJECTS
from launcher.core.paths import as_path
from launcher.dataflows.datasets import checksums, sides
from launcher.dataflows.datasets.load import RunData, load_dataset
from launcher.dataflows.datasets.opening import open_dataset
from launcher.dataflows.datasets.record import DataRecord
from launcher.dataflows.datasets.sources import parquet_source
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import BOXES, INSTANCES, LABEL, MASK
from launcher.dataflows.images import CentreCrop, ImageExamples
from launcher.dataflows.masks import scan_masks
from launcher.dataflows.stream import BatchStream
from tests.harness import box_layouts, layouts, object_layouts
from tests.harness.buckets import Fault
from tests.support import saved_step, sets, stats, variables

EXAMPLES = [
    layouts.Example(number, split, label)
    for number, (split, label) in enumerate(
        (split, label) for split in ("train", "train", "val") for label in ("ant", "café#1%20")
    )
]
TRAIN = ["run", "resnet"] + sets(  # noqa: RUF005
    *("model.depth=8", "model.image_shape=[8,8]", "trainer.batch_size=8", "trainer.max_epochs=3"),
    *("trainer.steps_per_epoch=12", "trainer.checkpoint_every_steps=3", "trainer.num_parallel=2"),
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCHER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def new_machine():
    shutil.rmtree(os.environ["LAUNCHER_CACHE"], ignore_errors=True)
    OBJECTS.forget()


def noise(number, side=24):
    file = io.BytesIO()
    pixels = np.random.default_rng(number).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def files(root, count=120, side=24):
    for number in range(count):
        layouts.put(root / "ab"[number % 2] / f"{number}.png", noise(number, side))


def shards(root, count=120, side=24):
    for shard in range(2):
        members = {}
        for number in range(shard, count, 2):
            members |= {f"{number}.png": noise(number, side), f"{number}.cls": b"%d" % (number % 3)}
        layouts.put_tar(root / f"train-{shard:03d}.tar", members.items())


def parquet(root, count=120, side=24):
    columns = {"image": [noise(n, side) for n in range(count)], "label": ["a", "b"] * (count // 2)}
    layouts.put_parquet(root / "train.parquet", columns, row_group_size=10)


def uploaded(bucket, write, *arguments):
    write(Path("data").absolute(), *arguments)
    bucket.copy_in(Path("data"), "data")
    return bucket.url("data")


def loaded(path, target=LABEL, record=None, **keys):
    kind = {LABEL: DatasetSettings, MASK: MaskDataset}.get(target, BoxDataset)
    run = RunData(record and DataRecord.read(record.to_bytes(), record.digest))
    if record:
        new_machine()
    return load_dataset(kind(path=path, **keys), target, Purpose.TRAIN, run=run)


def contents(data, target):
    found = [data.format, data.class_names, len(data.unused)]
    for name, split in data.by_name.items():
        source = split.image_source
        for index, row in enumerate(split.rows.tolist()):
            found += [name, split.name(index), split.image(index).tobytes()]
            if target is LABEL:
                found.append(split.labels[index].tolist())
            else:
                own = source.annotation(row).values if target is MASK else source.objects(row).boxes
                found.append(own.tolist())
    return found


def downloads(s3):
    """The requests for objects so far, and not for listings."""
    return [each for each in s3.requests if each.method == "GET" and "/" in each.key]


def bytes_asked(s3):
    spans = (re.findall(r"\d+", each.environ["HTTP_RANGE"]) for each in downloads(s3))
    return sum(int(last) + 1 - int(first) for first, last in spans)


def layout_cases():
    for target, writers in ((LABEL, layouts.WITH_LABELS), (MASK, layouts.WITH_MASKS)):
        yield from ((write, target, (EXAMPLES, layouts.Style())) for write in writers)
    photos = box_layouts.photos(counts=(3, 2, 1))
    yield from ((write, BOXES, (photos,)) for write in box_layouts.LAYOUTS)
    yield from ((write, INSTANCES, (photos,)) for write in object_layouts.LAYOUTS)


@pytest.mark.parametrize(
    ("write", "target", "arguments"),
    [pytest.param(*case, id=f"{case[0].__name__}-{case[1].plural}") for case in layout_cases()],
)
def test_every_layout_reads_as_its_local_copy_does(bucket, write, target, arguments):
    url = uploaded(bucket, write, *arguments)
    wanted = contents(loaded("data", target), target)
    shutil.rmtree("data")
    data = loaded(url, target)
    assert contents(data, target) == wanted
    assert contents(again := loaded(url, target, data.record), target) == wanted
    assert again.record.digest == data.record.digest


@pytest.mark.parametrize(
    ("write", "target", "arguments"),
    [
        (files, LABEL, ()),
        (shards, LABEL, ()),
        (parquet, LABEL, ()),
        (layouts.tfrecords, LABEL, (EXAMPLES, layouts.Style())),
        (box_layouts.voc, BOXES, (box_layouts.photos(),)),
        (box_layouts.yolo, BOXES, (box_layouts.photos(),)),
    ],
)
def test_a_new_machine_reads_no_header_or_annotation_again(s3, bucket, write, target, arguments):
    url = uploaded(bucket, write, *arguments)
    record = loaded(url, target).record
    s3.requests.clear()
    loaded(url, target, record)
    # It looks at the start of a tar to tell its format, and compares a sample with the record.
    assert len(downloads(s3)) <= (80 if write in (shards, parquet) else 8)


def test_copies_in_a_large_set_are_found_without_downloading_it(s3, bucket, monkeypatch):
    monkeypatch.setattr(sides, "_DECODED_IMAGES", 100)
    files(Path("data/train"), 600, side=4)
    layouts.put(Path("data/val/a/copy.png"), noise(0, 4))
    layouts.put(Path("data/val/b/own.png"), noise(9999, 4))
    bucket.copy_in(Path("data"), "data")
    data = loaded(bucket.url("data"))
    assert len(data.train) == 599 and data.train.name(0) != "a/0.png"
    assert len({each.key for each in downloads(s3)}) < 280  # the fingerprint's sample


def test_checking_masks_reads_only_the_start_of_each_image(s3, bucket):
    for number in range(3):
        layouts.put(Path(f"data/images/{number}.png"), noise(number, 400))
        Image.fromarray(np.eye(400, dtype=np.uint8)).save(file := io.BytesIO(), "PNG")
        layouts.put(Path(f"data/masks/{number}.png"), file.getvalue())
    bucket.copy_in(Path("data"), "data")
    data = open_dataset(as_path(bucket.url("data")), MASK)
    checksums.of_targets(data.train, data)
    assert [each.values for each in scan_masks(data.splits)] == [[0, 1]] * 3
    assert bytes_asked(s3) < 3 * 400 * 400


def test_etags_that_are_no_md5_find_the_same_copies(bucket, monkeypatch):
    from launcher.core import paths

    monkeypatch.setattr(sides, "_DECODED_IMAGES", 0)
    monkeypatch.setattr(paths, "listed_md5", lambda path: f"{hash(path) % 2**60:032x}")
    files(Path("data/train"), 6)
    layouts.put(Path("data/val/a/copy.png"), noise(0))
    bucket.copy_in(Path("data"), "data")
    assert len(loaded(bucket.url("data")).train) == 5


@pytest.mark.parametrize("write", [files, shards])
def test_a_host_fetches_its_slice_of_the_next_batches_and_nothing_else(s3, bucket, write):
    url = uploaded(bucket, write, 400, 8)
    split = loaded(url, LABEL, loaded(url).record, cache_gb=100e-6).train
    shutil.rmtree(os.environ["LAUNCHER_CACHE"], ignore_errors=True)
    s3.requests.clear()
    examples = ImageExamples(split, CentreCrop((8, 8, 3)))
    batches = iter(BatchStream(examples, 8, 0, position=80_000, places=np.arange(2)))
    next(batches)
    source, order = split.image_source, examples.order(0)
    mine = (split.rows[at] for step in range(60) for at in order(80_000 + 8 * step, 8)[:2])
    allowed = {(source._file(row)[5:], f"bytes={source.offsets[row]}") for row in mine}
    asked = {(each.key, each.environ["HTTP_RANGE"].partition("-")[0]) for each in downloads(s3)}
    assert len(asked) > 2 and asked <= allowed


def test_a_run_moves_between_a_bucket_and_a_local_copy(bucket):
    url = uploaded(bucket, files, 20)
    for first, then in ((url, "data"), ("data", url)):
        data = loaded(first)
        moved = loaded(then, LABEL, data.record)
        assert moved.record.digest == data.record.digest and not moved.changes
        assert moved.train.image(0).shape == (24, 24, 3)


@pytest.mark.parametrize("before_the_start", [True, False])
def test_an_object_that_has_changed_is_named(bucket, before_the_start):
    url = uploaded(bucket, files, 200)
    data = loaded(url, LABEL, loaded(url).record)
    name, edited = data.train.name(1), noise(777)
    assert len(edited) == Path("data", name).stat().st_size
    bucket.put(f"data/{name}", edited)
    if before_the_start:
        assert loaded(url, LABEL, data.record).changes == (f"edited files (1): {url}/{name}",)
    else:
        with pytest.raises(InputError, match=f"{url}/{name}: has changed since"):
            data.train.image(1)


@pytest.mark.parametrize("key", ["../x.png", "a/../../x.png", "a//x.png", "a/\x1b[0m.png"])
def test_a_listing_with_a_key_that_is_no_path_is_refused_at_once(cli, s3, bucket, key):
    url = uploaded(bucket, files, 4)
    bucket.put(f"data/{key.replace(chr(27), chr(9))}", noise(0))
    s3.requests.clear()
    assert "is no file's path. Rename or delete it" in cli("check-data", url, status=2).err
    assert len(s3.requests) < 6


def test_a_hostile_archive_in_a_bucket_is_refused_and_a_sound_one_is_read(cli, bucket):
    for name, member in (("good", "a/1.png"), ("bad", "../1.png")):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr(member, noise(0))
        bucket.put(f"{name}.zip", file.getvalue())
    assert "1 in train" in cli("check-data", bucket.url("good.zip")).out
    assert "lies outside it" in cli("check-data", bucket.url("bad.zip"), status=2).err


def test_what_is_missing_or_refused_is_named(cli, s3, bucket):
    assert f"{bucket.url('no')} does not exist" in cli("check-data", bucket.url("no"), status=2).err
    assert "there is no bucket absent" in cli("check-data", "s3://absent/data", status=2).err
    s3.interfere = lambda _: Fault(403, code="AccessDenied")
    assert "403 AccessDenied" in cli("check-data", bucket.url("data"), status=2).err


def test_rights_to_the_datas_own_prefix_are_enough(cli, s3, bucket):
    files(Path("data"), 4)
    bucket.copy_in(Path("data"), "sets/val")
    s3.interfere = lambda request: (
        None
        if re.search("sets(/|%2F)val", request.environ["RAW_URI"])
        else Fault(403, code="AccessDenied")
    )
    assert "4 in" in cli("check-data", bucket.url("sets/val")).out


def test_a_run_beside_its_data_and_folder_markers_are_no_examples(cli, bucket):
    url = uploaded(bucket, files, 20)
    bucket.put("data/a/", b"")
    cli(*TRAIN, "--data", url, "--dir", f"{url}/run", *sets("trainer.max_epochs=1"))
    bucket.put("data/run/objects/picture", noise(1000))
    assert "20 in train" in cli("check-data", url).out
    assert "count" in cli("eval", f"{url}/run").out


def test_an_outage_is_waited_out_and_a_long_one_saves_and_fails(cli, s3, bucket, monkeypatch):
    url = uploaded(bucket, files)
    command = [*TRAIN, *sets("trainer.checkpoint_every_steps=1000", "dataset.cache_gb=5e-5")]
    cli(*command, "--data", "data", "--dir", "local")
    monkeypatch.setenv("LAUNCHER_OUTAGE_SECONDS", "1")
    s3.interfere = lambda _: Fault() if saved_step("run") or len(s3.requests) % 50 == 0 else None
    assert "no answer for 1 s" in cli(*command, "--data", url, "--dir", "run", status=1).err
    assert saved_step("run") >= 12
    s3.interfere = lambda _: None
    cli(*command, "--data", url, "--dir", "run")
    assert stats("run", "loss") == stats("local", "loss")


@pytest.mark.slow
@pytest.mark.parametrize("write", [files, shards, parquet])
def test_kills_with_a_small_wiped_cache_end_with_the_local_runs_bits(
    cli, spawn, bucket, cache, write
):
    url = uploaded(bucket, write, 120, 48)
    tenth = sum(path.stat().st_size for path in Path("data").rglob("*.*")) / 10
    cli(*TRAIN, "--data", "data", "--dir", "local")
    command = [*TRAIN, "--data", url, "--dir", "run", *sets(f"dataset.cache_gb={tenth / 1e9}")]
    for step in (3, 12, 21):
        new_machine()
        process = spawn(*command)
        process.wait_until(lambda step=step: saved_step("run") >= step)
        os.kill(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        assert sum(path.stat().st_size for path in cache.glob("objects/??/*")) <= tenth
    new_machine()
    cli(*command)
    np.testing.assert_equal(variables("run"), variables("local"))


def test_the_cache_gives_no_damaged_or_misplaced_piece_and_keeps_to_its_limit(cache):
    pieces = ObjectCache(gigabytes=40_960 / 1e9)
    for number in range(3):
        pieces.put(str(number), bytes([number]) * 4000)
    first, second, third = (Path(pieces._file(str(number))) for number in range(3))
    shutil.copy(second, third)
    first.write_bytes(first.read_bytes()[:-1])
    assert [pieces.get(key) for key in "012"] == [None, b"\1" * 4000, None]
    (cache / "objects/used").write_bytes(b"damaged")
    for number in range(3, 40):
        time.sleep(0.005)  # for the file system's clock
        assert pieces.renew("1")
        pieces.put(str(number), bytes(4000))
        assert len(list(cache.glob("objects/??/*"))) <= 10
    assert pieces.get("39") and not pieces.get("3")


def test_parquet_past_memory_reads_each_row_group_once_in_random_order(monkeypatch):
    monkeypatch.setattr(parquet_source, "_KEPT_BYTES", 1)
    parquet(Path("data"))
    read, groups = parquet_source.ParquetSource._read_group, []
    monkeypatch.setattr(
        parquet_source.ParquetSource,
        "_read_group",
        lambda source, group: groups.append(group) or read(source, group),
    )
    source = parquet_source.ParquetSource([Path("data/train.parquet")], "image")
    rows = np.random.default_rng(0).permutation(120).tolist() * 2
    assert [source.read(row) for row in source.fetched(rows)] == list(map(noise, rows))
    assert sorted(groups) == list(range(12))
