"""--load keeps the rows of a head whose classes the new data has too."""

import json
from pathlib import Path

import numpy as np
import pytest

import launcher
from tests.support import class_folders, picture, tiny_config, variables

ONE_STEP = {"max_epochs": 1, "steps_per_epoch": 1, "num_examples_to_generate": 0}


def loaded(name, source, trained=None, **sections):
    """The variables of a run from `source`, at a rate that changes none."""
    model = sections.pop("model", {}) | {"learning_rate": 1e-30}
    config = tiny_config(name, trained, trainer=ONE_STEP, model=model, **sections)
    launcher.run(name, config=config, dir="run", load=source / "model-10")
    return variables("run"), variables(source / "model-10")


@pytest.mark.parametrize(
    ("name", "variable", "axis"),
    [
        ("resnet", "linear/W", 1),
        ("transformer", "classes", 0),
        ("pixelcnn", "layer0/class_bias", 0),
    ],
)
@pytest.mark.cases(slow=["transformer-classes-0"], extended=["pixelcnn-layer0/class_bias-0"])
def test_known_classes_keep_their_rows_beside_a_new_one(name, variable, axis, trained):
    before = launcher.load(trained("resnet")).class_names
    data = class_folders("data", ["0 new", before[2], before[1]])
    new, old = (
        np.moveaxis(each[variable], axis, 0)
        for each in loaded(name, trained(name), trained, dataset={"path": str(data)})
    )
    np.testing.assert_allclose(new[1:3], old[1:3], atol=1e-20)
    assert not any(np.allclose(new[0], row, atol=1e-7) for row in old)
    if name == "transformer":  # Its last row stands for no class.
        assert (new[3] == old[-1]).all()


@pytest.mark.slow
def test_one_known_class_leaves_the_probabilities_of_a_fitted_head_as_they_are(trained):
    found, known = [], launcher.load(trained("resnet")).class_names[0]
    for name in (known, f"{known} by another name"):
        data = class_folders(f"data {name}", ["0 new", name, "z new"])
        config = tiny_config("resnet", trainer=ONE_STEP, model={"learning_rate": 1e-30})
        launcher.run("resnet", config=config, data=data, dir=name, load=trained("resnet"))
        found.append(launcher.load(name)(picture(0, (8, 8))[None]))
    assert abs(found[0]["logits"] - found[1]["logits"]).max() > 1e-3
    np.testing.assert_allclose(found[0]["probabilities"], found[1]["probabilities"], atol=1e-4)


@pytest.mark.slow
def test_a_head_for_several_pixels_keeps_each_pixels_rows():
    names, model = ["a", "b", "c", "d"], {"stem_stride": 2, "num_labels": 4}
    config = tiny_config("segmentation", model=model, dataset={"class_names": names})
    launcher.run("segmentation", config=config, dir="first")
    loaded("segmentation", Path("first"), model=model, dataset={"class_names": names[::-1]})
    new, old = (variables(path)["decoder/logits/W"] for path in ("run", "first"))
    assert (new.reshape(-1, 4) == old.reshape(-1, 4)[:, ::-1]).all() and new.shape[3] == 16


@pytest.mark.slow
def test_keypoints_keep_their_rows_by_their_own_names(trained):
    names = json.loads((trained("pose") / "config.json").read_text())["model"]["keypoint_names"]
    new, old = loaded("pose", trained("pose"), model={"keypoint_names": names[::-1]})
    name = "decoder/regions/output/W"
    assert (new[name] == old[name][..., ::-1]).all()
