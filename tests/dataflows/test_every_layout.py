"""One data set, written in every layout and spelling, comes back the same."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.config.schema import DatasetSettings, MaskDataset
from launcher.dataflows.datasets import registry
from launcher.dataflows.datasets.load import load_dataset, whole_dataset
from launcher.dataflows.datasets.opening import guess_target
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import LABEL, MASK
from tests.harness import layouts
from tests.harness.layouts import Example, Style
from tests.support import ROOT

SPELLINGS = {
    "train": ["train", "training", "train_set", "trainset", "training-data"],
    "val": ["val", "valid", "validation", "dev", "val_set", "validation data"],
    "test": ["test", "testing", "test_set", "testset"],
}


@st.composite
def data_sets(draw, has_test):
    case = draw(st.sampled_from([str, str.upper, str.title, str.capitalize]))
    splits = {split: case(draw(st.sampled_from(names))) for split, names in SPELLINGS.items()}
    style = Style(splits, draw(st.sampled_from(",;\t|")), case)
    names = ["bus", "café", "sea_lion", "Zebra", "train", "test_tube"]
    classes = ["ant", *draw(st.sets(st.sampled_from(names), min_size=1, max_size=3))]
    order = ["train", "train", "val", *(["test"] if has_test and draw(st.booleans()) else [])]
    pairs = draw(st.permutations([(split, label) for split in order for label in sorted(classes)]))
    return [Example(number, *pair) for number, pair in enumerate(pairs, 100)], style


def numbers(split):
    return [int(split.image(index)[0, 0, 0]) for index in range(len(split))]


def in_split(examples, split):
    return [each for each in examples if each.split == split]


@pytest.mark.parametrize("write", layouts.WITH_LABELS, ids=lambda write: write.__name__)
@settings(max_examples=15)
@given(data=st.data())
def test_labelled_examples_classes_and_splits_come_back(write, data):
    examples, style = data.draw(data_sets(write not in layouts.WITHOUT_TEST_SPLIT))
    root = Path(tempfile.mkdtemp(dir="."), "data").absolute()
    write(root, examples, style)
    found = load_dataset(DatasetSettings(path=root, watch_test=True), LABEL, Purpose.TRAIN)
    assert (found.format, found.unused) == (layouts.WITH_LABELS[write], {})
    assert list(found.class_names) == sorted({each.label for each in examples})
    assert set(found.by_name) == {each.split for each in examples}
    for name, split in found.by_name.items():
        labels = [found.class_names[label] for label in split.labels]
        wanted = [(each.number, each.label) for each in in_split(examples, name)]
        assert sorted(zip(numbers(split), labels)) == wanted
    named = DatasetSettings(path=root, format=found.format, watch_test=True)
    for_eval = load_dataset(named, LABEL, Purpose.VALIDATE).relabelled(found.class_names)
    assert for_eval.val.fingerprint() == found.val.fingerprint()


@pytest.mark.parametrize("write", layouts.WITH_MASKS, ids=lambda write: write.__name__)
@settings(max_examples=15)
@given(data=st.data())
def test_images_masks_and_splits_come_back(write, data):
    examples, style = data.draw(data_sets(write not in layouts.WITHOUT_TEST_SPLIT))
    root = Path(tempfile.mkdtemp(dir="."), "data").absolute()
    write(root, examples, style)
    found = load_dataset(MaskDataset(path=root, watch_test=True), MASK, Purpose.TRAIN)
    assert (found.format, found.unused) == (layouts.WITH_MASKS[write], {})
    assert set(found.by_name) == {each.split for each in examples}
    for name, split in found.by_name.items():
        masks = [split.image_source.annotation(row).values.tolist() for row in split.rows]
        wanted = [(each.number, each.mask.tolist()) for each in in_split(examples, name)]
        assert sorted(zip(numbers(split), masks)) == wanted
    assert (
        whole_dataset(MaskDataset(path=root), guess_target(MaskDataset(path=root)))
        .with_validation()
        .val.fingerprint()
        == found.val.fingerprint()
    )


def test_the_manual_lists_every_format_once():
    manual = (
        (ROOT / "docs/reference/formats.md").read_text().split("## Layouts")[1].split("\n## ")[0]
    )
    listed = [line.split("`")[1] for line in manual.splitlines() if line.startswith("| `")][1:]
    assert listed == list(dict.fromkeys(entry.name for entry in registry.FORMATS))
