"""What all contestants agree on."""

import gzip
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

CPUS = len(os.sched_getaffinity(0))
BATCH, SMALL_BATCH = 32, 8  # the second is that of segmentation and detection
BFLOAT16 = bool(os.environ.get("BENCHMARK_BFLOAT16"))  # whether training has mixed precision
EXPORT_CALLS = 20  # in one round
VQVAE_STEPS, RESNET_STEPS, LOADER_BATCHES = 40, 2, 80  # in one round
SEGMENTATION_STEPS, DETECTION_STEPS = 6, 6
DIFFUSION_STEPS, DIFFUSION_BATCH = 20, 64
# The sizes of the shipped configs, and the classes and the objects an image of the built-in data.
SEGMENTATION_SHAPE, SEGMENTATION_CLASSES = (160, 160), 4
DETECTION_SHAPE, DETECTION_CLASSES, OBJECTS = (192, 256), 3, 6


class Evaluation(NamedTuple):
    weights: str  # for the launcher
    timm_name: str
    batch: int
    batches: int  # in one round


EVALUATIONS = {
    "resnet": Evaluation("hf:timm/resnet50.a1_in1k", "resnet50.a1_in1k", 16, 4),
    "vit": Evaluation("hf:google/vit-base-patch16-224", "vit_base_patch16_224", 8, 2),
}


def fashion_mnist() -> np.ndarray:
    content = gzip.decompress(
        Path(os.environ["BENCHMARK_FASHION"], "train-images-idx3-ubyte.gz").read_bytes()
    )
    return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 28, 28, 1).copy()


def photos() -> Path:
    """Class folders of JPEG files."""
    return Path(os.environ["BENCHMARK_PHOTOS"])


PUBLISHED_RESNET = "resnet18.a1_in1k"
DETR = "facebook/detr-resnet-50"


def detr_photos() -> list[Path]:
    """Five photos of several sizes."""
    return sorted(photos().glob("*/*"))[::400]
