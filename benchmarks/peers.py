"""The launcher beside its peers, in interleaved rounds on the same model, data, batch and cores."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.contestants.rounds import MARK
from benchmarks.measuring import interleaved, linked_photos, peers_environment, ratio, run_chosen
from benchmarks.preemption import checkpoint_stall, first_step


@contextlib.contextmanager
def contestant(
    command: str, arguments: argparse.Namespace, folder: Path
) -> Iterator[Callable[[], float]]:
    """Yields a function that has it do one round, and gives its rate."""
    module, *rest = command.split()
    env = peers_environment(arguments.bfloat16) | {
        "BENCHMARK_FASHION": str(arguments.fashion_mnist),
        "BENCHMARK_PHOTOS": str(folder / "photos"),
        "LAUNCHER_CACHE": str(folder / "cache"),
    }
    python = arguments.peers_python if module == "pytorch" else sys.executable
    log = folder / f"{command}.log"
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "start_new_session": True,
    }
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [python, "-m", f"benchmarks.contestants.{module}", *rest],
            env=env,
            stderr=errors,
            **pipes,
        ) as process,
    ):

        def one_round() -> float:
            print(file=process.stdin, flush=True)
            if not (line := next((line for line in process.stdout if line.startswith(MARK)), None)):
                raise RuntimeError(log.read_text())
            time.sleep(0.4)  # for its loader to fill its queue and fall idle
            return float(line.removeprefix(MARK))

        try:
            one_round()  # the warm-up, with any compiling
            yield one_round
        finally:
            os.killpg(process.pid, 9)


def contest(
    title: str,
    commands: dict[str, str],
    arguments: argparse.Namespace,
    folder: Path,
    gflop: float = 0,
) -> None:
    """`gflop` is what an image takes by the direct method, to set the rate against that of a large
    matrix product.
    """
    linked_photos(arguments.photos, folder / "photos", 2000)
    commands = {
        name: command
        for name, command in commands.items()
        if arguments.compiled or "compiled" not in command
    }
    with contextlib.ExitStack() as stack:
        everyone = commands | ({"matmul": "ours matmul"} if gflop else {})
        rates = interleaved(
            {
                name: stack.enter_context(contestant(command, arguments, folder))
                for name, command in everyone.items()
            },
            arguments.rounds,
        )
    peak = statistics.median(rates.pop("matmul", [0]))
    print(f"{title} (a matrix product runs at {peak:.0f} GFLOP/s)" if gflop else title)
    for name, values in rates.items():
        rate = statistics.median(values)
        share = f"{rate * gflop / peak:5.0%} of that" if gflop else ""
        print(
            f"  {name:<24}{rate:8.2f} images/s {share}   launcher / this: "
            f"{ratio(rates['launcher'], values)}"
        )


def beside_pytorch(work: str, peer: str = "PyTorch") -> dict[str, str]:
    return {
        "launcher": f"ours {work}",
        peer: f"pytorch {work}",
        f"{peer}, compiled": f"pytorch {work} compiled",
    }


def vqvae(arguments: argparse.Namespace, folder: Path) -> None:
    commands = beside_pytorch("vqvae") | {"Lightning": "pytorch lightning"}
    if not arguments.bfloat16:
        commands |= {"Keras 3": "keras_fit", "stock tensorpack": "stock vqvae"}
    contest("VQ-VAE training", commands, arguments, folder, gflop=0.2)


def resnet(arguments: argparse.Namespace, folder: Path) -> None:
    title = "ResNet-18 training from JPEG files"
    contest(title, beside_pytorch("resnet"), arguments, folder, gflop=10.9)


def segmentation(arguments: argparse.Namespace, folder: Path) -> None:
    contest("U-Net training", beside_pytorch("segmentation"), arguments, folder)


def detection(arguments: argparse.Namespace, folder: Path) -> None:
    contest("Detector training", beside_pytorch("detection"), arguments, folder)


def diffusion(arguments: argparse.Namespace, folder: Path) -> None:
    contest("Diffusion training", beside_pytorch("diffusion"), arguments, folder)


def evaluation(arguments: argparse.Namespace, folder: Path) -> None:
    title = "ResNet-50 evaluation from JPEG files"
    contest(title, beside_pytorch("evaluate resnet", "timm"), arguments, folder, gflop=8.2)


def vit(arguments: argparse.Namespace, folder: Path) -> None:
    title = "ViT-B/16 evaluation from JPEG files"
    contest(title, beside_pytorch("evaluate vit", "timm"), arguments, folder, gflop=35.1)


def detr(arguments: argparse.Namespace, folder: Path) -> None:
    commands = {"launcher": "ours detr", "transformers": "pytorch detr"}
    contest("DETR's prediction from JPEG files", commands, arguments, folder)


def exports(arguments: argparse.Namespace, folder: Path) -> None:
    commands = {"launcher": "ours export onnx", "timm": "pytorch export"}
    commands |= {f"launcher, {kind}": f"ours export {kind}" for kind in ("tflite", "saved-model")}
    contest("ResNet-50's ONNX export at batch 1", commands, arguments, folder)


def loading(arguments: argparse.Namespace, folder: Path) -> None:
    contest(
        "Crop and flip",
        {"launcher": "ours load", "torchvision": "pytorch load", "tf.data": "stock load"},
        arguments,
        folder,
    )


def cached_loading(arguments: argparse.Namespace, folder: Path) -> None:
    for title, recipe in (("Crop and flip", ""), ("The ImageNet config, with colours", "imagenet")):
        commands = {"launcher": f"ours load cached {recipe}", "tf.data": "stock load"}
        place = folder / (recipe or "plain")
        contest(f"{title}, from dataset.cache", commands, arguments, place)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", type=Path, required=True, help="class folders of ImageNet's JPEG files"
    )
    parser.add_argument(
        "--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist")
    )
    parser.add_argument(
        "--peers-python",
        default=".venv-peers/bin/python",
        help="has benchmarks/peers.txt installed",
    )
    parser.add_argument(
        "--no-compiled", dest="compiled", action="store_false", help="leave out torch.compile"
    )
    parser.add_argument(
        "--bfloat16", action="store_true", help="train with mixed precision, and PyTorch's autocast"
    )
    parser.add_argument("--rounds", type=int, default=5)
    contests = [vqvae, resnet, segmentation, detection, evaluation, vit, loading, cached_loading]
    run_chosen([*contests, diffusion, detr, exports, checkpoint_stall, first_step], parser)
