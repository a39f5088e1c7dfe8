"""What each of the fast CPU kernels gains: a whole step's time without it, over that with it."""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import launcher
from benchmarks.measuring import interleaved, ratio
from launcher.assembly.request import Request
from launcher.compat.startup import start_tensorflow
from tests.harness.bare import bare_step

Step = Callable[[], Any]
Work = Callable[[contextlib.ExitStack], Step]

_SECONDS_A_ROUND = 0.7
_KERNELS, _ONEDNN = "launcher.models.layers.cpu_kernels", "launcher.compat.onednn"


def training(experiment: str, *keys: str) -> Work:
    return lambda held: held.enter_context(bare_step(experiment, Request(set=keys)))[0]


def evaluation(experiment: str, weights: str, *shape: int) -> Work:
    def open_model(_: contextlib.ExitStack) -> Step:
        images = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
        return functools.partial(launcher.load(experiment, load=f"hf:{weights}"), images)

    return open_model


def nothing(*_: Any) -> None:
    return None


class Case(NamedTuple):
    """`work` is timed as it is, and with `replacement` for the attribute `target`."""

    work: Work
    target: str
    replacement: Any = nothing


_RESNET = ("model.depth=18", "trainer.batch_size=16")
_RESNET_50 = evaluation("classifier", "timm/resnet50.a1_in1k", 16, 224, 224)
_UNET = training("segmentation", "model.image_shape=[160, 160]", "trainer.batch_size=8")
_VQVAE = training("vqvae", "model.image_shape=[28, 28, 1]")
_DIFFUSION = training("diffusion", "model.image_shape=[28, 28, 1]")
CASES = {
    "winograd": Case(
        training("resnet", *_RESNET, "model.image_shape=[224, 224]"), f"{_KERNELS}._tile"
    ),
    "winograd-evaluation": Case(_RESNET_50, f"{_KERNELS}._tile"),
    # The limit is 32 channels under AVX2, and 64 under AVX-512.
    **{
        f"{name}-winograd-from-{n}": Case(work, f"{_KERNELS}._fewest_channels", lambda n=n: n)
        for name, work in (("unet", _UNET), ("vqvae", _VQVAE))
        for n in (32, 64)
    },
    "patches": Case(_VQVAE, f"{_KERNELS}._FEW_CHANNELS", 0),
    "dense": Case(
        evaluation("classifier", "google/vit-base-patch16-224", 8, 224, 224),
        f"{_KERNELS}.faster_dense",
    ),
    "fusion": Case(_DIFFUSION, f"{_KERNELS}._WORTH_COMPILING", float("inf")),
    "two-ops": Case(_UNET, "launcher.engine.graph.session.is_built_in"),
    "padding": Case(
        training("resnet", *_RESNET, "model.image_shape=[64, 64]"),
        f"{_ONEDNN}.single_images_are_slow",
    ),
    "halves": Case(
        evaluation("detection", "facebook/detr-resnet-50", 1, 600, 800), f"{_KERNELS}._in_halves"
    ),
    "kept-filter": Case(_RESNET_50, f"{_ONEDNN}.keep_filter"),
}


def seconds(step: Step, count: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(count):
        step()
    return time.perf_counter() - started


def measure(case: Case, rounds: int) -> str:
    with contextlib.ExitStack() as held:
        with mock.patch(case.target, case.replacement):
            changed = case.work(held)
            changed()  # An evaluation's graph is built at its first call.
        shipped = case.work(held)
        shipped()
        count = max(round(_SECONDS_A_ROUND / seconds(shipped)), 1)
        steps = {"changed": changed, "shipped": shipped}
        timers = {name: functools.partial(seconds, step, count) for name, step in steps.items()}
        return ratio(*interleaved(timers, rounds).values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CASES, help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    start_tensorflow()
    for name in arguments.names:
        print(f"{name}: {measure(CASES[name], arguments.rounds)}", flush=True)
