"""Writes runs.tar.xz and expected.json, with the data and the custom models of release 0.2.0."""

import inspect
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import launcher  # before TensorFlow
import numpy as np
from launcher.models import registry
from tests.released.v0_2_0 import make as earlier
from tests.released.v0_2_0.make import DETECTOR, LONGER, ON_CODES, recipe

HERE = Path(__file__).absolute().parent
DIT = {"num_hiddens": 8, "num_heads": 2, "num_layers": 1, "sample_steps": 2}
DETR = {"width": 8, "heads": 2, "mlp_width": 8, "queries": 4}
DETR |= {"encoder_layers": 1, "decoder_layers": 1}
SAME = ("vqvae", "pixelcnn", "transformer", "embedding", "vae", "resnet", "table")
SAME += ("segmentation", "hovernet", "yolo", "own-model", "fork", "rollback", "from-a-bucket")

RECIPES = {name: earlier.RECIPES[name] for name in SAME} | {
    "diffusion": recipe("diffusion", "data/classes", model=DIT | {"patch_size": 4}),
    "latent-diffusion": recipe(
        "diffusion", "data/classes", model=DIT | {"patch_size": 2}, trainer=ON_CODES
    ),
    "instances": recipe(
        "instances", "data/shapes", model=DETECTOR | {"num_prototypes": 4}, **LONGER
    ),
    "pose": recipe("pose", "data/shapes", model=DETECTOR, **LONGER),
    "detr": recipe(
        "detection",
        "data/coco",
        model={"architecture": "detr", "depth": 8, "resnet_width": 4, "detr": DETR}
        | {"image_shape": [24, 24]},
    ),
    "joined": recipe("detection", ["data/voc", "data/more/voc"], model=DETECTOR, **LONGER),
    "averaged": recipe(
        "resnet",
        "data/classes",
        model={"depth": 8, "resnet_width": 4},
        trainer={"moving_average_decay": 0.9},
    ),
}
SWEEP = ["sweep", "user_models.py:Swept", "--grid", "model.shrink=0,1,9", "--halving", "3"]
SWEEP += ["--set", "model.width=5", "--dir", "sweep", "--parallel", "1", "--json"]


def write_shapes():
    """The rectangles of data/coco, each with a triangle as its mask and two keypoints."""
    shutil.copytree("data/coco", "data/shapes")
    for path in Path("data/shapes").glob("*/_annotations.coco.json"):
        coco = json.loads(path.read_text())
        for category in coco["categories"]:
            category["keypoints"] = ["start", "end"]
        for entry in coco["annotations"]:
            x, y, width, height = entry["bbox"]
            entry["segmentation"] = [[x, y, x + width, y, x + width, y + height]]
            entry["keypoints"] = [x + 1, y + 1, 2, x + width - 1, y + height - 1, 2]
        path.write_text(json.dumps(coco))


def write_data():
    earlier.write_objects(np.random.default_rng(2))
    Path("data/more").mkdir()
    shutil.move("data/voc", "data/more")
    earlier.write_classes(np.random.default_rng(0))
    earlier.write_objects(np.random.default_rng(1))
    write_shapes()


def command(*arguments, STOP_THE_SWEEP=""):
    """Stops the sweep in its second round, where `Swept` waits at step 6."""
    line, pipe = [sys.executable, "-m", "launcher", *arguments], subprocess.PIPE
    variables = os.environ | {"STOP_THE_SWEEP": STOP_THE_SWEEP}
    with subprocess.Popen(line, stdout=pipe, stderr=pipe, env=variables) as process:
        for said in process.stderr:
            if STOP_THE_SWEEP and said.endswith(b": training\n"):
                time.sleep(2)
                process.terminate()
        printed = process.stdout.read()
    return subprocess.CompletedProcess(line, process.returncode, printed)


def check_nothing_is_left_out():
    programs = [HERE / "python_api.py", earlier.HERE / "python_api.py"]
    programs += [earlier.HERE / name for name in earlier.USERS_FILES]
    text = "".join(path.read_text() for path in programs)
    wanted = [f"launcher.{name}" for name in launcher.__all__]
    for name in ("run", "evaluate", "load", "predict", "export"):
        parameters = inspect.signature(getattr(launcher, name)).parameters.values()
        wanted += [f"{each.name}=" for each in parameters if each.kind == each.KEYWORD_ONLY]
    missing = [word for word in wanted if word not in text]
    missing += set(registry.BUILTIN) - {of["experiment"] for of in RECIPES.values()}
    assert not missing, missing


if __name__ == "__main__":
    assert launcher.__version__ == "0.3.0"
    check_nothing_is_left_out()
    logging.getLogger("launcher").addFilter(lambda record: not record.exc_info)  # it has paths
    root = Path("/tmp/launcher-0.3.0")
    root.mkdir()
    for name in earlier.USERS_FILES:
        shutil.copy(earlier.HERE / name, root)
    vars(earlier).update(HERE=HERE, RECIPES=RECIPES, SWEEP=SWEEP, command=command)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LAUNCHER_CACHE"] = cache
        os.chdir(root)
        write_data()
        earlier.write_runs()
        expected = earlier.results()
        for copy in root.glob("sweep/*/.manifest.json.copy"):  # as `pack` does with the manifest
            copy.write_text(copy.read_text().replace(str(HERE.parents[2]), "@CODE@"))
        earlier.pack(root)
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
