"""Writes runs.tar.xz and expected.json. Run it with commit 6281aa4 on PYTHONPATH."""

import contextlib
import inspect
import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import launcher  # before TensorFlow
import numpy as np
import tensorflow as tf
from launcher.config.trees import merge
from launcher.models import registry
from PIL import Image
from tests.harness import buckets

HERE = Path(__file__).absolute().parent
USERS_FILES = ("user_models.py", "user_layers.py")
TIMINGS = ("_seconds", "_per_second", "_wait_share", "_memory_mb")

# Adam's usual epsilon would blow rounding noise up to whole steps.
TINY = {
    "trainer": {
        "batch_size": 8,
        "steps_per_epoch": 4,
        "max_epochs": 3,
        "epsilon": 0.001,
        "num_examples_to_generate": 2,
        "max_to_keep": 2,
    }
}
VQVAE = {"num_hiddens": 8, "num_residual_hiddens": 4, "num_layers": 1, "learning_rate": 0.003}
VQVAE |= {"embedding_dim": 4, "num_embeddings": 8}
ON_CODES = {"vqvae_checkpoint_path": "runs/vqvae"}
UNET = {"num_hiddens": 4, "num_layers": 2, "learning_rate": 0.01}
DETECTOR = UNET | {"backbone": "unet", "num_layers": 3, "min_stride": 2, "pyramid_channels": 4}
DETECTOR |= {"image_shape": [24, 24]}
LONGER = {"stop": 57, "trainer": {"steps_per_epoch": 20}}  # so that objects are found
VIT = {"backbone": "vit", "vit": {"patch_size": 4, "width": 8, "depth": 1, "heads": 2, "grid": 4}}
OWN_EPSILON = {"epsilon": 1e-8}
REGRESSOR, KERAS = "user_models.py:Regressor", "user_models.py:KerasClassifier"
SWEEP = ["sweep", "user_models.py:Swept", "--grid", "model.width=4,5", "--dir", "sweep"]
SWEEP += ["--parallel", "1", "--json"]


def recipe(experiment, data=None, stop=6, fork=None, **sections):
    config = merge(TINY, sections)
    return {"experiment": experiment, "data": data, "config": config, "fork": fork, "stop": stop}


RECIPES = {
    "vqvae": recipe("vqvae", "data/classes", model=VQVAE),
    "adversarial": recipe(
        "vqvae",
        "data/classes",
        model=VQVAE
        | {"quantizer": "fsq", "adversarial_weight": 0.5}
        | {"adversarial_start": 5, "discriminator_hiddens": 4},
    ),
    "pixelcnn": recipe(
        "pixelcnn", "data/classes", model={"num_hiddens": 4, "num_layers": 2}, trainer=ON_CODES
    ),
    "transformer": recipe(
        "transformer",
        "data/classes",
        model={"num_hiddens": 8, "num_heads": 2, "num_layers": 1},
        trainer=ON_CODES,
    ),
    "embedding": recipe(
        "embedding",
        "data/classes",
        model={"num_hiddens": 4, "num_layers": 1, "embedding_dim": 8},
        trainer=ON_CODES,
    ),
    "vae": recipe("vae", "data/classes", model={"num_hiddens": 8, "latent_dim": 3}),
    "resnet": recipe(
        "resnet", "data/classes", model={"depth": 8}, trainer={"freeze": ["^group[12]"]}
    ),
    "classifier": recipe("classifier", "data/classes", model=VIT),
    "table": recipe("classifier", "data/table", model=VIT),
    "tar": recipe("classifier", "data/classes.tar", model=VIT),
    "segmentation": recipe("segmentation", "data/masks", model=UNET),
    "hovernet": recipe("hovernet", "data/masks", model=UNET | {"learning_rate": 0.03}, **LONGER),
    "coco": recipe("detection", "data/coco", model=DETECTOR, **LONGER),
    "voc": recipe("detection", "data/voc", model=DETECTOR, **LONGER),
    "yolo": recipe("detection", "data/yolo", model=DETECTOR, **LONGER),
    "own-model": recipe(REGRESSOR, model={"learning_rate": 0.02}),
    "ported": recipe("user_models.py:Ported", trainer=OWN_EPSILON),
    "keras": recipe(KERAS, "data/classes"),
    "gan": recipe("user_models.py:GAN", model={"learning_rate": 0.02}),
    "fork": recipe(REGRESSOR, stop=7, fork="runs/own-model", model={"learning_rate": 0.005}),
    "rollback": recipe(
        REGRESSOR,
        stop=10,
        model={"learning_rate": 0.02, "bad_step": 6},
        trainer={"on_non_finite": "rollback"},
    ),
    "from-a-bucket": recipe("vae", "data/classes", model={"num_hiddens": 4, "latent_dim": 2}),
}


def put(path, content):
    """Writes text, or an array as an image."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content)
    else:
        Image.fromarray(np.uint8(content)).save(path)


def write_classes(rng):
    (y, x), rows = np.mgrid[:16, :16], ["file,label"]
    for name, wave in {"across": x, "down": y, "slanted": x + y}.items():
        for number in range(20):
            pixels = 128 + 100 * np.sin(wave[..., None] * 0.7 + rng.uniform(0, 3, 3))
            pixels = pixels + rng.uniform(-9, 9, pixels.shape)
            put(f"data/classes/{name}/{number}.png", pixels)
            put(f"data/table/images/{len(rows)}.png", pixels)
            rows.append(f"images/{len(rows)}.png,{name}")
    put("data/table/labels.csv", "\n".join(rows) + "\n")
    archive("data/classes.tar", "w", Path("data/classes"))


def write_objects(rng):
    """Two rectangles an image, as masks and in each box format."""
    names = ["red", "green"]
    for split, numbers in {"train": range(16), "val": range(16, 22)}.items():
        categories = [{"id": label + 1, "name": name} for label, name in enumerate(names)]
        coco = {"images": [], "annotations": [], "categories": categories}
        for number in numbers:
            pixels, mask = rng.uniform(0, 30, (24, 24, 3)), np.zeros((24, 24))
            objects, lines = "", ""
            for label, name in enumerate(names):
                x, y, width, height = rng.integers([0, 0, 6, 6], [14, 14, 11, 11]).tolist()
                pixels[y : y + height, x : x + width, label] += 200
                mask[y : y + height, x : x + width] = label + 1
                box = {"image_id": number, "category_id": label + 1, "bbox": [x, y, width, height]}
                coco["annotations"].append({"id": 2 * number + label + 1} | box)
                corners = {"xmin": x + 1, "ymin": y + 1, "xmax": x + width, "ymax": y + height}
                tags = "".join(f"<{key}>{value}</{key}>" for key, value in corners.items())
                objects += f"<object><name>{name}</name><bndbox>{tags}</bndbox></object>"
                shares = np.divide([x + width / 2, y + height / 2, width, height], 24)
                lines += f"{label} {' '.join(map(str, shares))}\n"
            file = f"{number}.png"
            coco["images"].append({"id": number, "file_name": file, "width": 24, "height": 24})
            for folder in ("masks/{}/images", "coco/{}", "voc/JPEGImages", "yolo/images/{}"):
                put(f"data/{folder.format(split)}/{file}", pixels)
            put(f"data/masks/{split}/masks/{file}", mask)
            put(f"data/voc/Annotations/{number}.xml", f"<annotation>{objects}</annotation>")
            put(f"data/yolo/labels/{split}/{number}.txt", lines)
        put(f"data/coco/{split}/_annotations.coco.json", json.dumps(coco))
        put(f"data/voc/ImageSets/Main/{split}.txt", "\n".join(map(str, numbers)))
    put("data/yolo/data.yaml", f"train: images/train\nval: images/val\nnames: {names}\n")


@contextlib.contextmanager
def stopping_after(step):
    """Expects the block to be stopped by a SIGTERM that follows this step."""
    from launcher.engine.trainers.base import ResumableTrainer

    run_step = ResumableTrainer.run_step

    def signalling(trainer):
        run_step(trainer)
        if trainer.global_step == step:
            os.kill(os.getpid(), signal.SIGTERM)

    ResumableTrainer.run_step = signalling
    try:
        yield
    except launcher.Stopped:
        return
    finally:
        ResumableTrainer.run_step = run_step
    raise AssertionError(f"The run did not stop after step {step}.")


def start(of, folder):
    sys.argv = ["launcher", "run", of["experiment"]]
    keys = {key: of[key] for key in ("config", "data", "fork")}
    return launcher.run(of["experiment"], dir=folder, **keys)


def command(*arguments, **variables):
    line = [sys.executable, "-m", "launcher", *arguments]
    return subprocess.run(line, stdout=subprocess.PIPE, env=os.environ | variables)


def write_runs():
    with buckets.Server().running() as server:
        os.environ.update(server.environment)
        bucket = buckets.Client(server.environment)
        for name, of in RECIPES.items():
            with stopping_after(of["stop"]):
                start(of, bucket.url() if name == "from-a-bucket" else f"runs/{name}")
        bucket.copy_out("runs/from-a-bucket")
    assert command(*SWEEP, STOP_THE_SWEEP="1").returncode == 128 + signal.SIGTERM


def results():
    """Resumes each run and the sweep, and then puts them back as they were."""
    found = {}
    Path("weights").mkdir()
    for name, of in RECIPES.items():
        run = f"runs/{name}"
        shutil.copytree(run, "stopped")
        scores = launcher.evaluate(run)
        rows = [
            {key: value for key, value in row.items() if not key.endswith(TIMINGS)}
            for row in start(of, run)
        ]
        found[name] = of | {"eval": scores, "stats": rows}
        reader = tf.train.load_checkpoint(run)
        names = [key for key in reader.get_variable_to_shape_map() if "optimizer/" not in key]
        np.savez(f"weights/{name}.npz", **{key: reader.get_tensor(key) for key in names})
        shutil.rmtree(run)
        shutil.move("stopped", run)
    shutil.copytree("sweep", "stopped")
    ranking = json.loads(command(*SWEEP).stdout)
    shutil.rmtree("sweep")
    shutil.move("stopped", "sweep")
    return {"root": str(Path.cwd()), "runs": found, "sweep": {"command": SWEEP, "ranking": ranking}}


def check_nothing_is_left_out():
    text = "".join((HERE / name).read_text() for name in ("python_api.py", *USERS_FILES))
    wanted = [f"launcher.{name}" for name in launcher.__all__]
    for function in (launcher.run, launcher.evaluate):
        wanted += [f"{name}=" for name in list(inspect.signature(function).parameters)[1:]]
    missing = [word for word in wanted if word not in text]
    missing += set(registry.BUILTIN) - {of["experiment"] for of in RECIPES.values()}
    assert not missing, missing


def archive(path, mode, folder):
    with tarfile.open(path, mode) as tar:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            if file.suffix not in (".py", ".pyc"):
                member = tarfile.TarInfo(str(file.relative_to(folder)))
                member.size = file.stat().st_size
                with file.open("rb") as content:
                    tar.addfile(member, content)


def pack(root):
    """Checksums cover the root's path, so it stays. No other path of the machine may."""
    places = {Path(launcher.__file__).parents[1]: "@CODE@", sys.prefix: "@PYTHON@"}
    paths = "|".join(re.escape(str(place)) for place in (*places, sys.base_prefix, HERE)).encode()
    host = rf"\b{re.escape(socket.gethostname())}\b".encode()
    for path in filter(Path.is_file, root.rglob("*")):
        content = path.read_bytes()
        if path.suffix == ".pyc":
            continue
        if "from-a-bucket" not in path.parts and path.name in ("manifest.json", "log.log"):
            for place, name in places.items():
                content = content.replace(str(place).encode(), name.encode())
            path.write_bytes(content)
        assert not re.search(paths, content), path
        assert not (path.suffix in (".json", ".log") and re.search(host, content)), path
    archive(HERE / "runs.tar.xz", "w:xz", root)


if __name__ == "__main__":
    assert launcher.__version__ == "0.2.0"
    check_nothing_is_left_out()
    logging.getLogger("launcher").addFilter(lambda record: not record.exc_info)  # it has paths
    root = Path("/tmp/launcher-0.2.0")
    root.mkdir()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LAUNCHER_CACHE"] = cache
        os.chdir(root)
        for name in USERS_FILES:
            shutil.copy(HERE / name, root)
        write_classes(np.random.default_rng(0))
        write_objects(np.random.default_rng(1))
        write_runs()
        expected = results()
        pack(root)
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
