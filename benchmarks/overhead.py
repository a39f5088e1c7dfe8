"""What the launcher adds to the model's own work."""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np

import launcher
from benchmarks.measuring import interleaved, ratio, run_chosen, sets
from launcher.assembly.request import Request
from launcher.core import console
from launcher.models import registry
from tests.harness.bare import bare_step
from tests.harness.forked import Forked
from tests.harness.loopback import private_network, tf_config

_STEPS = 40


def epoch(arguments: argparse.Namespace, folder: Path) -> None:
    """Each epoch of a real run is followed by as many steps of a bare loop over the same graph."""
    with console.captured():
        base = registry.find("vqvae")
    import tensorpack

    bare_rates = []

    class BareLoop(tensorpack.Callback):
        def _trigger(self) -> None:
            trainer = self.trainer
            feeds = trainer.input.next_feeds()[0][0] | {trainer.step.step: self.global_step - 1}
            trainer.sess.run(trainer.train_op, feeds)
            started = time.perf_counter()
            for _ in range(_STEPS):
                trainer.sess.run(trainer.train_op, feeds)
            bare_rates.append(_STEPS * 32 / (time.perf_counter() - started))

    config = {
        "trainer": {
            "steps_per_epoch": _STEPS,
            "max_epochs": arguments.rounds + 1,
            "eval_every_epochs": 1000,
        }
    }
    with console.quietly():
        experiment = type("Timed", (base,), {"callbacks": lambda self: [BareLoop()]})
        rows = launcher.run(experiment, config=config, data="fashion-mnist", dir=folder)
    print(
        "An epoch's speed over a bare loop's: "
        f"{ratio([row['images_per_second'] for row in rows[1:]], bare_rates[1:])}"
    )
    print(f"  peak memory, with evaluation: {rows[-1]['peak_memory_mb']:.0f} MB")


def sampling(arguments: argparse.Namespace, folder: Path) -> None:
    """Four 16x16 grids from the default PixelCNN: one code at a time, against the whole network for
    each code.
    """
    short = [
        "trainer.steps_per_epoch=1",
        "trainer.max_epochs=1",
        "dataset.limit_train=32",
        "dataset.limit_val=2",
        "trainer.num_examples_to_generate=0",
    ]
    with console.quietly():
        launcher.run("vqvae", set=[*short, "model.image_shape=[64,64]"], dir=folder / "vqvae")
        launcher.run(
            "pixelcnn",
            set=[*short, f"trainer.vqvae_checkpoint_path={folder}/vqvae"],
            dir=folder / "prior",
        )
    from launcher.inference.trained import open_trained
    from launcher.models.pixelcnn import generate

    trained, labels = open_trained(str(folder / "prior"), Request()), np.arange(4, dtype=np.int32)
    network = trained.model.predictor(
        lambda *inputs: {"logits": trained.model.logits(*inputs)}, trained.pretrained.weights
    )

    def plain() -> None:
        codes = np.zeros((4, 16, 16), np.int32)
        for row, column in np.ndindex(16, 16):
            codes[:, row, column] = network(codes, labels)["logits"][:, row, column].argmax(1)

    def fast() -> None:
        generate(trained.pretrained.weights, (16, 16), labels, lambda logits, *_: logits.argmax(1))

    def timed(function: object) -> float:
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    found = interleaved(
        {"plain": lambda: timed(plain), "fast": lambda: timed(fast)}, arguments.rounds
    )
    print(
        "PixelCNN sampling, times faster than the plain way: "
        f"{ratio(found['plain'], found['fast'])}"
    )


def reduction(arguments: argparse.Namespace, folder: Path) -> None:
    """A ResNet-50 on images so small that two hosts' step, less one host's, is the reduction of its
    gradients.
    """
    model = ["model.depth=50", "model.num_labels=1000", "model.image_shape=[32,32]"]
    with bare_step("resnet", Request(set=[*model, "trainer.batch_size=2"])) as (_, trainer):
        megabytes = trainer.step.reduced_bytes / 1e6
    short = [
        "trainer.steps_per_epoch=3",
        f"trainer.max_epochs={arguments.rounds + 1}",
        "trainer.eval_every_epochs=1000",
    ]
    short += [
        "dataset.limit_val=2",
        "trainer.num_threads=1",
        "trainer.max_to_keep=1",
        "model.learning_rate=1e-4",
    ]

    def step_seconds(hosts: int) -> float:
        command = [
            "run",
            "resnet",
            "--dir",
            folder / str(hosts),
            *sets(*model, *short, f"trainer.batch_size={2 * hosts}"),
        ]
        with private_network() as enter:
            processes = [
                Forked(command, folder / f"{rank}.log", tf_config(rank, hosts), enter)
                for rank in range(hosts)
            ]
            if any([process.wait() for process in processes]):  # noqa: C419
                raise RuntimeError(processes[0].output)
        return statistics.median(
            row["train_seconds"] / 3
            for row in json.loads((folder / f"{hosts}/stats.json").read_text())[1:]
        )

    alone, together = step_seconds(1), step_seconds(2)
    print(f"ResNet-50 reduces {megabytes:.1f} MB a step.")
    extra = together - alone
    print(f"Between two processes that takes {extra:.2f} s ({together:.2f} - {alone:.2f}).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    run_chosen([epoch, sampling, reduction], parser)
