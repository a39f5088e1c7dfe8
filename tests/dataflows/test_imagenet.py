import tarfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import tensorflow as tf

from launcher import InputError
from launcher.config.schema import DatasetSettings
from launcher.dataflows.datasets import imagenet_labels
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.datasets.wnids import all_wnids
from launcher.dataflows.examples import LABEL
from tests.support import picture, save_image

WNIDS, INDICES = ["n01443537", "n15075141", "n01440764"], [1, 999, 0]
NAMES = [f"ILSVRC2012_val_0000000{number}.JPEG" for number in (1, 2, 3)]


def flat(folder):
    return [
        save_image(Path(folder, name), picture(seed), format="PNG")
        for seed, name in enumerate(NAMES)
    ]


def tar(path, members, mode="w"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, source in members.items():
            archive.add(source, name)
    return path


def devkit(folder):
    Path(folder, "data").mkdir(parents=True)
    synsets = np.array(
        list(enumerate(sorted(WNIDS, reverse=True), 1)),
        [("ILSVRC2012_ID", object), ("WNID", object)],
    )
    scipy.io.savemat(Path(folder, "data/meta.mat"), {"synsets": synsets})
    Path(folder, "data/ILSVRC2012_validation_ground_truth.txt").write_text("2\n1\n3\n")
    return folder


def wnid_folders():
    for seed, (wnid, name) in enumerate(zip(WNIDS, NAMES)):
        save_image(f"data/val/{wnid}/{name}", picture(seed), format="PNG")


def unpacked_devkit():
    flat("data/val")
    devkit("data/ILSVRC2012_devkit_t12")


def original_tars():
    tar("data/ILSVRC2012_img_val.tar", {path.name: path for path in reversed(flat("loose"))})
    tar("data/ILSVRC2012_devkit_t12.tar.gz", {"ILSVRC2012_devkit_t12": devkit("kit")}, "w:gz")


def caffe():
    flat("data/val")
    rows = "".join(f"val\\{name}\t{label}\r\n\r\n" for name, label in zip(NAMES, (1, 2, 0)))
    Path("data/val.txt").write_bytes(f"File\tLabel\r\n{rows}".encode("utf-16"))
    Path("data/synsets.txt").write_text("\ufeff" + "\n".join(sorted(WNIDS)))


def kaggle():
    flat("data/ILSVRC/Data/CLS-LOC/val")
    rows = "".join(
        f"{name[:-5]};{wnid} 1 2 3 4 {wnid} 5 6 7 8 \n" for name, wnid in zip(NAMES, WNIDS)
    )
    Path("data/LOC_val_solution.csv").write_text(f"Solutions\n\nIMAGEID;predictionString\n{rows}")


def tfrecords(offset=1):
    Path("data").mkdir()
    for number, (path, index) in enumerate(zip(flat("loose"), INDICES)):
        example = tf.train.Example()
        features = example.features.feature
        features["image/encoded"].bytes_list.value.append(path.read_bytes())
        features["image/filename"].bytes_list.value.append(path.name.encode())
        features["image/class/label"].int64_list.value.append(index + offset)
        with tf.io.TFRecordWriter(f"data/validation-0000{number}-of-00003") as writer:
            writer.write(example.SerializeToString())


def validation(path="data"):
    return load_dataset(DatasetSettings(path=path), LABEL, Purpose.EVAL_EXTERNAL)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (wnid_folders, "wnid folders"),
        (unpacked_devkit, "devkit"),
        (original_tars, "tar files"),
        (caffe, "Caffe"),
        (kaggle, "Kaggle"),
        (tfrecords, "TFRecord"),
    ],
)
def test_every_layout_gives_the_same_images_with_their_true_indices(make, named):
    make()
    for path in ["data", *Path("data").rglob("val")]:
        data = validation(path)
        assert named in data.layout
        found = {
            Path(data.val.name(at)).name: (data.val.labels[at], data.val.image(at).tolist())
            for at in range(len(data.val))
        }
        assert found == {
            name: (index, picture(seed).tolist())
            for seed, (name, index) in enumerate(zip(NAMES, INDICES))
        }


def test_the_training_tar_of_tars_is_read_in_place():
    original_tars()
    inner = {
        f"{wnid}.tar": tar(f"{wnid}.tar", {f"{wnid}_1.JPEG": Path("loose", name)})
        for wnid, name in zip(WNIDS, NAMES)
    }
    tar("data/ILSVRC2012_img_train.tar", inner)
    dataset = DatasetSettings(path="data", prevent_leaks=False)  # The splits share their images.
    train = load_dataset(dataset, LABEL, Purpose.TRAIN).train
    assert train.labels.tolist() == [0, 1, 999]
    assert np.array_equal(train.image(2), picture(1))


def test_shards_whose_labels_start_at_0_are_refused():
    tfrecords(offset=0)
    with pytest.raises(InputError, match="from 1"):
        validation()


def test_an_image_without_a_label_is_named():
    unpacked_devkit()
    save_image("data/val/stray.png")
    with pytest.raises(InputError, match="stray.png"):
        validation()


@pytest.mark.slow
def test_the_three_real_label_formats_agree_on_all_50000_images(public_data):
    folder = public_data / "ilsvrc12-labels"
    by_devkit = imagenet_labels.read_devkit(folder)
    assert len(by_devkit) == 50_000
    assert by_devkit == imagenet_labels.read_caffe(folder / "val.txt", folder / "synsets.txt")
    assert by_devkit == imagenet_labels.read_kaggle(folder / "LOC_val_solution.csv")
    assert list(all_wnids()) == (folder / "synsets.txt").read_text().split()
