"""A program that uses the names and arguments that release 0.3.0 added to the Python API.

Run it in a folder that holds the unpacked runs.tar.xz and the user's two files of 0.2.0.
"""

import json
from pathlib import Path

import launcher  # before TensorFlow
import numpy as np
import tifffile
import user_models
from PIL import Image

PHOTO = "data/classes/down/0.png"


class Inspected(user_models.Regressor):
    def build_graph(self, features, targets):
        launcher.breakpoint(features=features)
        return super().build_graph(features, targets)


def train_and_evaluate():
    assert len(launcher.run(Inspected, set=["trainer.max_epochs=1"], trust_code=True)) == 1
    scores = launcher.evaluate("runs/resnet", sheet="mistakes.png", tta=True, trust_code=True)
    assert 0 <= scores["top1_error"] <= 1
    assert Image.open("mistakes.png").width > 16


def predict():
    keys = {"config": {"trainer": {"eval_batch_size": 2}}, "set": ["trainer.num_parallel=0"]}
    pixels = np.asarray(Image.open(PHOTO))
    both = launcher.predict("resnet", [PHOTO, pixels], load="runs/resnet", gpus=[], **keys)
    assert np.allclose(*(found["probabilities"] for found in both), atol=1e-6)
    (found,) = launcher.predict("runs/resnet", PHOTO, features=True, trust_code=True)
    assert found["features"].ndim == 1

    (found,) = launcher.predict("runs/yolo", np.zeros((60, 60, 3), np.uint8), tile=32, tta=True)
    assert found["boxes"].shape == (len(found["class_names"]), 4)
    launcher.predict("runs/instances", "data/yolo/images/val", out="labelled", format="coco")
    written = Path("labelled/annotations/instances_default.json")
    assert len(json.loads(written.read_text())["images"]) == 6

    options = {"tile": (32, 32), "metadata": None, "photometric": "rgb"}
    with tifffile.TiffWriter("slide.svs") as file:
        file.write(np.tile(pixels, (4, 4, 1)), description="Aperio|MPP = 0.25", **options)
    launcher.predict("runs/hovernet", "slide.svs", out="by-level", level=0)
    launcher.predict("runs/hovernet", "slide.svs", out="by-size", mpp=0.5)
    assert all(any(Path(name).glob("*.geojson")) for name in ("by-level", "by-size"))


def export():
    path = launcher.export("runs/vae", "encoder", format="saved-model", part="encoder")
    assert (path / "saved_model.pb").exists()
    path = launcher.export(
        "resnet",
        "resnet.onnx",
        format="onnx",
        config={"trainer": {"eval_batch_size": 2}},
        set=["trainer.num_parallel=0"],
        data="data/classes",
        load="runs/resnet",
        gpus=[],
        int8=True,
        int8_tolerance=10.0,
        benchmark=True,
        trust_code=True,
    )
    assert path.stat().st_size > 0


if __name__ == "__main__":
    train_and_evaluate()
    predict()
    export()
    print("Every name works.")
