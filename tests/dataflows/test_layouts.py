import gzip
import hashlib
import http.server
import io
import json
import os
import struct
import tarfile
import threading
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import InputError
from launcher.config.schema import DatasetSettings
from launcher.dataflows.datasets import builtin, walk
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.sources import file_index
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import LABEL
from launcher.dataflows.formats.arrays import read_idx
from tests.support import class_folders, contents, picture, save_image

IMAGES, LABELS = picture(0, (6, 20), 1).reshape(6, 4, 5), np.uint8([0, 1, 2, 0, 1, 2])


def opened(path, share=0.1):
    """Open data with its splits as they are written, though they may share images."""
    dataset = DatasetSettings(
        path=path, train_val_split=share, watch_test=True, prevent_leaks=False
    )
    return load_dataset(dataset, LABEL, Purpose.TRAIN)


def labelled(data, split="train"):
    split = getattr(data, split)
    return [
        (split.name(index), data.class_names[split.labels[index]]) for index in range(len(split))
    ]


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_validation_patches_share_no_pixel_with_training_patches():
    data, covered = builtin.open_builtin("photos"), {}
    for number, split in enumerate(data.splits):
        for photo, _, corner in (split.name(index).partition("/") for index in range(len(split))):
            top, left = map(int, corner.split("-"))
            covered.setdefault(photo, np.zeros((2, 700, 700), bool))[
                number, top : top + 32, left : left + 32
            ] = True
    assert len(covered) == 7
    assert all(both.any((1, 2)).all() and not both.all(0).any() for both in covered.values())


def test_idx_files_are_read_plain_or_gzipped():
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES)))
    Path("train-labels-idx1-ubyte").write_bytes(idx(LABELS))
    Path("t10k-images.idx3-ubyte").write_bytes(idx(IMAGES[:2]))
    Path("t10k-labels.idx1-ubyte").write_bytes(idx(LABELS[1:3]))
    data = opened(".")
    assert np.array_equal(data.train.image(3)[..., 0], IMAGES[3])
    assert (data.train.labels.tolist(), data.val.labels.tolist()) == (LABELS.tolist(), [1, 2])


@given(st.binary(max_size=24), st.integers(0, 24), st.booleans())
def test_any_bytes_give_an_idx_array_or_an_input_error(junk, place, zipped):
    content = idx(IMAGES[:1])
    content = (
        (gzip.compress(content, mtime=0) if zipped else content)[:place]
        + junk
        + content[place + len(junk) :]
    )
    Path("x").write_bytes(content)
    try:
        assert read_idx(Path("x")).nbytes < 1000
    except InputError as error:
        assert str(error).startswith("x: ")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES, "y_test": LABELS},
        {"train_images": IMAGES / 255, "train_labels": LABELS[:, None], "val_images": IMAGES},
        {"X": IMAGES[:, None].astype(np.int64), "y": np.eye(3)[LABELS]},
        {"arr_0": np.asfortranarray(IMAGES), "arr_1": np.array(list("abcabc"))},
    ],
)
def test_npz_files_in_their_usual_forms(arrays):
    np.savez_compressed("data.NPZ.npz", **arrays)
    train = opened("data.NPZ.npz", 0).train
    assert (train.image(4)[..., 0].tolist(), train.labels.tolist()) == (
        IMAGES[4].tolist(),
        LABELS.tolist(),
    )


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"x": np.array([print], object)}, "pickled"),
        ({"x": IMAGES - 0.5 - IMAGES.max()}, "pixels run"),
        ({"x": IMAGES, "y": LABELS[:2]}, "one label each"),
        ({"a": IMAGES, "b": IMAGES}, "x_train"),
    ],
)
def test_an_npz_that_could_be_misread_is_refused(arrays, expected):
    np.savez("data.npz", **arrays)
    with pytest.raises(InputError, match=expected):
        opened("data.npz")


def test_cifar10s_archive_is_read_in_place():
    with tarfile.open("cifar-10-binary.tar.gz", "w:gz") as archive:
        for name in [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = 3073
            archive.addfile(
                member, io.BytesIO(bytes([3] + [10] * 1024 + [20] * 1024 + [30] * 1024))
            )
    data = opened(".")
    assert (len(data.train), labelled(data, "val"), data.val.image(0)[5, 5].tolist()) == (
        5,
        [("0", "cat")],
        [10, 20, 30],
    )


def test_a_download_is_checked_and_cached_and_says_where_the_files_go_when_it_fails(monkeypatch):
    Path("file").write_bytes(b"content")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    address, right = (
        f"http://127.0.0.1:{server.server_port}/",
        {"file": hashlib.sha256(b"content").hexdigest()},
    )
    try:
        with pytest.raises(InputError, match="checksum"):
            builtin.download("set", address, {"file": "0" * 64})
        builtin.download("set", address, right)
    finally:
        server.shutdown()
        server.server_close()
    assert builtin.download("set", address, right)[0].read_bytes() == b"content"
    with pytest.raises(
        InputError, match=f"Put these files into {os.environ['LAUNCHER_CACHE']}/other"
    ):
        builtin.download("other", address, right)


def test_litter_odd_names_links_and_a_class_missing_from_validation_change_no_label():
    root, cafe = Path("my [1] d*ta"), "café"
    class_folders(root, ("ant", cafe, "zebra"), 1, ["Train"])
    class_folders("elsewhere", (unicodedata.normalize("NFD", cafe), "zebra"), 1, [""])
    (root / "VALID").symlink_to(Path("elsewhere").absolute())
    (root / "Train/ant/loop").symlink_to((root / "Train").absolute())
    for litter in (
        "__MACOSX/ant/0.png",
        ".ipynb_checkpoints/0.png",
        "ant/._0.png",
        "ant/Thumbs.db",
        ".DS_Store",
    ):
        save_image(root / "Train" / litter, format="PNG")
    (root / "Train/ant/notes.txt").write_text("BM is no bitmap")
    save_image(root / "Train/zebra/no extension", format="JPEG")
    data = opened(root)
    assert data.class_names == ("ant", cafe, "zebra")
    assert (data.train.labels.tolist(), data.val.labels.tolist()) == ([0, 1, 2, 2], [1, 2])


def test_nothing_depends_on_the_order_of_the_directory_or_on_where_it_is(monkeypatch):
    first = opened(class_folders("a", splits=[""], count=10))
    Path("a").rename("b")
    scandir = os.scandir

    class Backwards(list):
        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

    monkeypatch.setattr(
        walk.os, "scandir", lambda folder: Backwards(reversed(list(scandir(folder))))
    )
    second = opened("b")
    assert labelled(first, "val") == labelled(second, "val")
    assert [name for _, name in labelled(second, "val")] == ["cat", "dog"]
    assert not set(labelled(second)) & set(labelled(second, "val"))


def test_a_class_called_train_is_a_class():
    assert opened(class_folders("data", ("bus", "train"), splits=[""])).class_names == (
        "bus",
        "train",
    )


def test_loose_images_beside_class_folders_are_refused():
    save_image(class_folders("data", splits=[""]) / "stray.png")
    with pytest.raises(InputError, match="stray.png"):
        opened("data")


@pytest.mark.parametrize("edited", ["cat/0.png", "dog/1.png"])
def test_processes_that_share_the_check_of_an_index_notice_an_edit(edited, monkeypatch):
    monkeypatch.setattr(file_index, "_FILES_A_PROCESS", 1)
    monkeypatch.setattr(file_index, "usable_cpus", lambda: 2)
    source = opened(class_folders("data")).train.image_source
    assert source.has_its_sizes()
    assert edited in source.names()
    save_image(f"data/train/{edited}", picture(0, (30, 30)))
    assert not source.has_its_sizes()


def test_the_index_is_cached_outside_the_data_and_notices_changes(monkeypatch):
    monkeypatch.setattr(file_index, "CACHE_FROM_FILES", 1)
    monkeypatch.setattr(file_index, "_SETTLED_SECONDS", 0)
    before, first = contents(class_folders("data")), opened("data")
    with monkeypatch.context() as patch:
        patch.setattr(file_index.IndexBuilder, "add", None)
        assert opened("data").train.fingerprint() == first.train.fingerprint()
    assert contents("data") == before
    save_image("data/train/cat/0.png", picture(0, (30, 30)))
    assert opened("data").train.image(0).shape == (30, 30, 3)
    with pytest.raises(InputError, match="0.png: has changed since the run recorded it"):
        first.train.image(0)
    save_image("data/train/cat/new.png")
    assert len(opened("data").train) == 13


TABLE = "file,label,split\nimg/a.png,cat,train\nimg/b é.png,dog,train\nimg/c.png,dog,val\n"


def table(content, name="labels.csv"):
    for image in ("a", "b é", "c"):
        save_image(f"img/{image}.png")
    Path(name).write_bytes(
        content if isinstance(content, bytes) else content.encode(errors="surrogatepass")
    )
    return opened(name)


@pytest.mark.parametrize(
    "content",
    [
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        TABLE.replace("file,label,split", " File Name , LABEL,Split")
        .replace("val", "Validation")
        .encode("utf-8-sig"),
        "My file of label data\n\n" + TABLE.replace("\n", ",,\n,,\n"),
        TABLE.replace("/", "\\"),
        unicodedata.normalize("NFD", TABLE).replace("img/", "").replace(".png", ""),
        'split|extra|class|path\nval|"x|y"|dog|img/c.png\n'
        "train||dog|./img/b é.png\ntrain||cat|img/a.png",
    ],
)
def test_a_label_table_as_people_save_it(content):
    data = table(content)
    assert labelled(data) == [("img/a.png", "cat"), ("img/b é.png", "dog")]
    assert labelled(data, "val") == [("img/c.png", "dog")]


def test_whole_numbers_in_a_table_are_indices():
    assert table(TABLE.replace("cat", "10.0").replace("dog", "2")).train.labels.tolist() == [10, 2]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (TABLE.replace("dog,val", ",val"), "no val image, such as .*c.png, has a label"),
        (TABLE.replace("c.png", "z.png"), "line 4: img/z.png"),
        (TABLE + "img/a.png,dog,train", "lines 2 and 5"),
        (TABLE.replace(",val", ",other"), "line 4"),
        (TABLE.replace("cat", "Dog"), "differ only in case"),
        (TABLE.replace("cat", "cat, tabby"), "line 2"),
        (TABLE.partition("\n")[2], "no header"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_line(content, expected):
    with pytest.raises(InputError, match=expected):
        table(content)


@given(
    st.lists(
        st.sampled_from(
            [
                *',;\t"\n\r \\/.*\0',
                "img/a.png",
                "c",
                "cat",
                "train",
                "val",
                "file",
                "label",
                "1",
                "x" * 300,
            ]
        ),
        max_size=12,
    )
)
def test_any_table_gives_data_or_an_input_error(pieces):
    try:
        assert len(table("file,label\n" + "".join(pieces)).train) in (1, 2)
    except InputError as error:
        assert "labels.csv" in str(error)


def test_check_data_lists_damage_duplicates_leaks_and_the_balance(cli):
    root = class_folders("data", count=3)
    assert "unreadable or truncated: none" in cli("check-data", root).out
    (root / "train/cat/0.png").write_bytes((root / "train/cat/0.png").read_bytes()[:-30])
    (root / "val/cat/empty.jpg").touch()
    for path in ("train/dog/a.png", "train/dog/b.bmp"):
        save_image(root / path, picture(77))
    for path in ("train/cat/c.png", "val/cat/d.png"):
        save_image(root / path, picture(78))
    found = json.loads(cli("check-data", root, "--json", status=1).out)
    assert [Path(line.split(":")[0]).name for line in found["unreadable"]] == ["0.png", "empty.jpg"]
    assert [
        [Path(path).name for path in group]
        for group in found["duplicates"] + found["in_both_splits"]
    ] == [
        ["a.png", "b.bmp"],
        ["c.png", "d.png"],
    ]
    assert found["classes"] == {"cat": {"train": 4, "val": 5}, "dog": {"train": 5, "val": 3}}
