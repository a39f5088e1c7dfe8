"""Tiny configs, and ways to read a run folder that do not go through the launcher."""

import csv
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import signal
import sys
import tarfile
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from launcher.config.trees import merge
from tests.harness.compare_runs import TIMINGS

ROOT = Path(__file__).parents[1]
TOYS = Path(__file__).with_name("toys.py")

_SMALL_NET = {"num_hiddens": 4, "num_layers": 2, "image_shape": [32, 32]}
_SMALL_VQVAE = {"num_hiddens": 8, "num_residual_hiddens": 4, "num_embeddings": 16, "num_layers": 1}
_SMALL_DIT = {"num_hiddens": 8, "num_heads": 2, "num_layers": 2, "sample_steps": 2}
_SMALL_VIT = {"patch_size": 4, "width": 8, "depth": 2, "heads": 2, "grid": 3}
_SMALL_ENCODER = _SMALL_NET | {"max_stride": 4, "stochastic_depth": 0.3}
_SMALL_DETECTOR = _SMALL_NET | {"backbone": "unet", "num_layers": 3, "min_stride": 2}
_SMALL_DETECTOR |= {"pyramid_channels": 4, "min_score": 0.0, "max_detections": 10}
_SMALL_DETR = {"width": 8, "heads": 2, "mlp_width": 8, "queries": 10}
_SMALL_DETR |= {"encoder_layers": 1, "decoder_layers": 2}
KERAS_FAMILIES = [
    "mobilenet_v2_0.35",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "efficientnet_v2_b0",
    "convnext_tiny",
]
_TINY = {
    "vqvae": {"model": _SMALL_VQVAE | {"embedding_dim": 4}},
    "vqvae/fsq": {"model": _SMALL_VQVAE | {"quantizer": "fsq", "downsample": 8}},
    "vqvae/normalised": {
        "model": _SMALL_VQVAE | {"quantizer": "normalised", "code_dim": 3, "downsample": 16}
    },
    "vqvae/residual": {
        "model": _SMALL_VQVAE | {"quantizer": "residual", "embedding_dim": 4, "downsample": 2}
    },
    "vqvae/adversarial": {
        "model": _SMALL_VQVAE
        | {"embedding_dim": 4, "perceptual_weight": 1, "adversarial_weight": 0.5}
        | {"adversarial_start": 1, "discriminator_hiddens": 4}
    },
    "vqvae/ldm": {
        "model": {"architecture": "ldm", "quantizer": "kl", "embedding_dim": 2, "num_layers": 1}
        | {"num_hiddens": 4, "ldm": {"channels": [4, 4, 8], "groups": 2}}
    },
    "diffusion": {"model": _SMALL_DIT | {"patch_size": 8}},
    "diffusion/latent": {"model": _SMALL_DIT | {"patch_size": 1}},
    "diffusion/augmented": {"model": _SMALL_DIT, "dataset": {"augmentation": "shift"}},
    "transformer": {
        "model": {"num_hiddens": 8, "num_heads": 2, "num_layers": 2, "label_dropout": 0.3}
    },
    "pixelcnn": {"model": {"num_hiddens": 4, "num_layers": 2}},
    "vae": {
        "model": {"num_hiddens": 8, "latent_dim": 3, "kl_warmup_epochs": 1},
        "dataset": {"binarizer": "dynamic"},
    },
    "embedding": {"model": {"num_hiddens": 4, "num_layers": 1, "embedding_dim": 8}},
    "embedding/triplet": {
        "model": {"num_hiddens": 4, "num_layers": 1, "embedding_dim": 8, "mode": "triplet-hard"},
        "trainer": {"images_per_item": 2},
    },
    "resnet": {
        "model": {"depth": 8, "image_shape": [8, 8], "mixup": 0.4, "label_smoothing": 0.1},
        "dataset": {"colour_jitter": 0.2},
    },
    "segmentation": {"model": _SMALL_NET | {"auxiliary_weight": 0.3}, "dataset": {"rotation": 20}},
    "hovernet": {"model": _SMALL_NET | {"shared_decoder": True}},
    "detection": {"model": _SMALL_DETECTOR, "dataset": {"flip": "both"}},
    "instances": {
        "model": _SMALL_DETECTOR | {"num_prototypes": 4},
        "dataset": {"flip": "both"},
    },
    "pose": {"model": _SMALL_DETECTOR, "dataset": {"rotation": 10}},
    "hovernet/dilated": {
        "model": _SMALL_NET
        | {"variant": "np+dist", "backbone": "resnet", "resnet_width": 4, "output_stride": 8}
    },
    "classifier": {
        "model": {
            "backbone": "dinov2",
            "vit": _SMALL_VIT,
            "image_shape": [8, 12],
            "mixup": 0.4,
            "cutmix": 1.0,
            "stochastic_depth": 0.3,
            "layer_decay": 0.8,
            "class_weights": "auto",
        },
        "dataset": {"policy": "trivial-augment", "random_erasing": 0.5, "balanced_sampling": True},
    },
    "classifier/int8": {
        "model": {"depth": 8, "image_shape": [8, 8], "quantization_aware": True},
        "dataset": {"policy": "rand-augment"},
    },
    "segmentation/keras": {
        "model": _SMALL_ENCODER
        | {"backbone": "mobilenet_v2_0.35", "decoder": "fpn", "class_weights": "auto"}
    },
    "classifier/probe": {"model": {"depth": 8, "image_shape": [8, 8], "linear_probe": True}},
    "hovernet/vit": {
        "model": _SMALL_NET | {"backbone": "vit", "vit": _SMALL_VIT | {"patch_size": 8}}
    },
    "detection/vit": {
        "model": {"backbone": "vit", "vit": _SMALL_VIT | {"patch_size": 8}, "min_stride": 4}
        | {"image_shape": [32, 32], "pyramid_channels": 4, "min_score": 0.0, "max_detections": 10}
    },
    "detection/detr": {
        "model": {"architecture": "detr", "depth": 8, "resnet_width": 4, "image_shape": [24, 32]}
        | {"detr": _SMALL_DETR, "zero_init_residual": False, "padding": "even", "min_score": 0.0}
    },
    "detection/int8": {
        "model": {"depth": 8, "resnet_width": 4, "image_shape": [32, 32], "min_stride": 2}
        | {"pyramid_channels": 4, "min_score": 0.0, "max_detections": 10}
        | {"quantization_aware": True}
    },
    "detection/keras": {
        "model": _SMALL_ENCODER
        | {"backbone": "mobilenet_v2_0.35", "min_stride": 2, "pyramid_channels": 4}
        | {"min_score": 0.0, "max_detections": 10}
    },
    "hovernet/convnext": {"model": _SMALL_ENCODER | {"backbone": "convnext_tiny"}},
    **{
        f"classifier/{name}": {
            "model": {"backbone": name, "image_shape": [64, 64], "stochastic_depth": 0.2}
        }
        for name in KERAS_FAMILIES
    },
}
VARIANTS = ["embedding/triplet", "vqvae/adversarial", "detection/detr"]
VARIANTS += [  # These take minutes together, so only `make test-extended` runs them.
    pytest.param(name, marks=pytest.mark.extended)
    for name in _TINY
    if "/" in name and name not in VARIANTS
]


def tiny_config(name, trained=None, **sections):
    """Two epochs of five steps. `trained` gives the runs that some build on."""
    config = {
        "dataset": {"limit_train": 44, "limit_val": 23},
        "trainer": {
            "batch_size": 8,
            "steps_per_epoch": 5,
            "max_epochs": 2,
            "num_examples_to_generate": 2,
        },
    }
    if name == "vqvae/adversarial":
        config["model"] = {"perceptual_backbone": str(trained("resnet"))}
    if name.startswith(("pixelcnn", "transformer", "embedding", "diffusion/")):
        config["trainer"]["vqvae_checkpoint_path"] = str(trained("vqvae"))
    return merge(merge(config, _TINY[name]), sections)


def write_config(config, name="config.json"):
    Path(name).write_text(json.dumps(config))
    return name


def toy(name, *assignments, dir="run"):
    """The arguments that run one of toys.py."""
    return ["run", f"{TOYS}:{name}", "--dir", dir, *sets(*assignments)]


def sets(*assignments):
    return [f"--set={assignment}" for assignment in assignments]


def variables(path):
    """Of a run's newest checkpoint, or of a prefix, read by TensorFlow itself."""
    reader = tf.train.load_checkpoint(str(path))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def stats(run, name=None):
    rows = json.loads(Path(run, "stats.json").read_text())
    return rows if name is None else [row.get(name) for row in rows]


def validation_scores(row):
    """A row of stats.json, under the names that eval gives."""
    prefix = "validation_"
    return {name.removeprefix(prefix): row[name] for name in row if name.startswith(prefix)}


def logged_steps(run, tag):
    """The steps at which TensorBoard shows a scalar."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        event.step
        for event in EventAccumulator(str(run), purge_orphaned_data=False).Reload().Scalars(tag)
    ]


def curves(run):
    """Each scalar's (step, value) pairs in the event files, none purged, less the timings."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run), {"scalars": 0}, purge_orphaned_data=False).Reload()
    tags = (tag for tag in events.Tags()["scalars"] if not tag.endswith(TIMINGS))
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def saved_step(run):
    found = Path(run).glob("model-*.index")
    return max((int(path.stem.removeprefix("model-")) for path in found), default=0)


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_close(ours, theirs, tolerance=1e-5):
    assert set(ours) == set(theirs)
    for name in ours:
        np.testing.assert_allclose(
            ours[name], theirs[name], rtol=tolerance, atol=tolerance, err_msg=name
        )


def eagerly(function):
    """Call `function` as a user's eager code, which this thread, in graph mode, cannot."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def picture(seed=0, size=(12, 12), channels=3):
    return np.random.default_rng(seed).integers(0, 256, (*size, channels), np.uint8).squeeze()


def save_image(path, pixels=None, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = picture(sum(map(ord, str(path.parent.name + path.name)))) if pixels is None else pixels
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def class_folders(root, classes=("cat", "dog"), count=6, splits=("train", "val")):
    for seed, (split, name, number) in enumerate(
        (s, c, n) for s in splits for c in classes for n in range(count)
    ):
        save_image(Path(root, split, name, f"{number}.png"), picture(seed))
    return Path(root)


def flip_a_bit(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 3] ^= 4
    Path(path).write_bytes(content)


def die_at_file_operation(number):
    """Have this process get SIGKILL just before it renames, links or removes a file for the
    `number`th time.
    """
    count = itertools.count()

    def hook(event, _):
        if event in ("os.rename", "os.link", "os.remove") and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def unpack_released():
    """Put the run folders and the data of release 0.1.0 into the working folder.

    Gives how each run was started.
    """
    released = ROOT / "tests/released/v0_1_0"
    with tarfile.open(released / "runs.tar.xz") as archive:
        archive.extractall(filter="data")
    shutil.copy(released / "own_models.py", ".")
    for path in [*Path().rglob("manifest.json"), *Path().rglob("config.json")]:
        path.write_text(path.read_text().replace("@ROOT@", str(Path.cwd())))
    return json.loads((released / "expected.json").read_text())["runs"]


def users_files(run):
    """Put files into a run folder whose names are close to the run's own. Gives their contents."""
    names = [
        "images/mine.png",
        "images/epoch-0001-mine.png",
        "plugins/mine.py",
        "damaged/notes.txt",
        "max-planck.index",
    ]
    names += ["events.out.tfevents.notes", ".partial-thoughts", "plugins/profile/notes.txt"]
    for name in names:
        Path(run, name).parent.mkdir(parents=True, exist_ok=True)
        Path(run, name).write_bytes(name.encode())
    return {f"{run}/{name}": name.encode() for name in names}


def use_terminal(name):
    """Make a terminal this process's own, and its standard error."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    descriptor = os.open(name, os.O_RDWR)
    fcntl.ioctl(descriptor, termios.TIOCSCTTY, 0)
    os.dup2(descriptor, 2)


def stream_order(size, count, seed=0):
    """Give the first `count` indices of a run's stream, by the rule that released runs rely on."""
    passes = []
    for number in range(-(-count // size)):
        hashed = hashlib.blake2b(repr(("pass", seed, number)).encode(), digest_size=8).digest()
        rng = np.random.default_rng(int.from_bytes(hashed, "little") >> 1)
        passes.append(rng.permutation(size))
    return np.concatenate(passes)[:count]


def kill_at(step, spawn, *arguments, **options):
    """Start a toy that has the `Hold` callback, and kill it after `step`. Gives its output."""
    Path("hold").write_text(str(step))
    process = spawn(*arguments, **options)
    process.wait_until(Path("holding").exists)
    process.kill()
    for name in ("hold", "holding"):
        Path(name).unlink()
    return process.output


# CI kills a run a few times, and `make test-extended` 20 times.
with_kills = pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.extended)])


def some_photos(public_data, count):
    """Link every nth class of imagenet-200 into photos/."""
    for folder in sorted((public_data / "imagenet-200/val").iterdir())[:: 200 // count]:
        for path in folder.iterdir():
            Path("photos/val", folder.name).mkdir(parents=True)
            Path("photos/val", folder.name, path.name).symlink_to(path)
    return "photos"


def assert_same_predictions(ours, theirs, count):
    """Compare a predictions file with the stored one of the weights' publisher."""
    ours, theirs = rows_by_file(ours), rows_by_file(theirs)
    assert len(ours) == count
    for file, row in ours.items():
        assert row["top1"] == theirs[file]["top1"], file
        wanted = float(theirs[file]["top1_probability"])
        assert float(row["top1_probability"]) == pytest.approx(wanted, abs=1e-4), file


def rows_by_file(path):
    with Path(path).open() as file:
        return {row["file"]: row for row in csv.DictReader(file)}
