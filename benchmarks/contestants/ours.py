"""The launcher, through the same code as its commands."""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import launcher
from benchmarks.contestants import rounds, work
from launcher.assembly.request import Request
from launcher.compat.startup import start_tensorflow
from launcher.dataflows.datasets.opening import open_dataset
from launcher.dataflows.examples import LABEL
from launcher.models import registry


def train(
    name: str, steps: int, model: dict[str, Any], data: Any = None, batch: int = work.BATCH
) -> None:
    """A round is an epoch's steps, with everything that the launcher does around them."""
    import tensorpack

    from launcher.callbacks.savers import ModelSaver

    class Turns(tensorpack.Callback):
        def _before_epoch(self) -> None:
            next(item for item in self.trainer.callbacks if isinstance(item, ModelSaver)).wait()
            # Only now, so that the save does not run in another contestant's round.
            if self.epoch_num > 1:
                rounds.report(steps * batch, time.perf_counter() - self.seconds)
            self.started = rounds.wait_for_turn()

        def _after_epoch(self) -> None:
            self.seconds = time.perf_counter() - self.started

    # A subclass would be a custom model, which runs one op at a time.
    with_turns = mock.patch.object(registry.find(name), "callbacks", lambda _: [Turns()])
    trainer = {
        "batch_size": batch,
        "steps_per_epoch": steps,
        "max_epochs": 1000,
        "eval_every_epochs": 1000,
        "precision": "bfloat16" if work.BFLOAT16 else "float32",
    }
    with tempfile.TemporaryDirectory() as folder, with_turns:
        launcher.run(
            name,
            config={"dataset": {"prevent_leaks": False}, "model": model, "trainer": trainer},
            data=data,
            dir=folder,
        )


def forever(batches: Iterator[Any], count: int, size: Callable[[Any], int]) -> None:
    rounds.serve(lambda: sum(map(size, itertools.islice(batches, count))))


def evaluate() -> None:
    from launcher.dataflows.datasets.splits import Purpose
    from launcher.inference.evaluator import validation_evaluator
    from launcher.inference.trained import open_trained

    job = work.EVALUATIONS[sys.argv[2]]
    request = Request(
        set=[f"trainer.eval_batch_size={job.batch}"], data=work.photos(), load=job.weights
    )
    trained = open_trained("classifier", request, Purpose.EVAL_EXTERNAL)
    flow = validation_evaluator(trained.model)
    assert flow
    outputs = flow.outputs(trained.pretrained.weights, ["top1_error"])
    forever(outputs, job.batches, lambda batch: len(batch[0]))


def detr() -> None:
    """From JPEG files to boxes, as `predict` does before it draws and writes them."""
    from launcher.dataflows.datasets.probe import index_inputs
    from launcher.inference.tasks import Boxes
    from launcher.inference.trained import open_trained

    trained = open_trained("detection", Request(load=f"hf:{work.DETR}"))
    task, inputs = Boxes(trained), index_inputs(work.detr_photos())

    def detect() -> int:
        items = (task.item("", "", inputs.image(at)) for at in range(len(inputs)))
        return sum(map(len, task.results(items)))

    rounds.serve(detect)


def export() -> None:
    """One image at a time, through ResNet-50's export in the format given."""
    import numpy as np

    from launcher.distributed.devices import Devices
    from launcher.inference.export.formats import FORMATS
    from launcher.inference.export.graph import Served

    with tempfile.TemporaryDirectory() as folder:
        weights, kind = work.EVALUATIONS["resnet"].weights, sys.argv[2]
        path = launcher.export("classifier", f"{folder}/model", format=kind, load=weights)
        start_tensorflow()
        network = FORMATS[kind].open(Served(None, ["image"], ["logits"], {}), path, Devices())
        image = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)
        rounds.serve(lambda: len([network(image) for _ in range(work.EXPORT_CALLS)]))


def load() -> None:
    """Crop and flip. With `imagenet`, vary the colours as that config does; with `cached`, read
    from dataset.cache at a short side of 256.
    """
    from launcher.dataflows.augmentation import Colour, RandomResizedCrop
    from launcher.dataflows.datasets.sources.decoded_cache import cached
    from launcher.dataflows.images import CentreCrop, ImageExamples
    from launcher.dataflows.stream import BatchStream

    split, shape = open_dataset(work.photos(), LABEL).splits[0], (224, 224, 3)
    if "cached" in sys.argv:
        split = cached(split, 256)
        split.image_source.fill()
    colour = Colour(0.4, 0.1) if "imagenet" in sys.argv else Colour()
    examples = ImageExamples(split, CentreCrop(shape), RandomResizedCrop(shape, 0.08, True, colour))
    stream = BatchStream(examples, work.BATCH, 0, work.CPUS)
    stream.pool = stream.fork_pool(work.BATCH)
    forever(iter(stream), work.LOADER_BATCHES, lambda batch: len(batch[0]))


def matmul() -> None:
    """Counts GFLOP in place of images."""
    import tensorflow.compat.v1 as tfv1

    from launcher.distributed.devices import Devices

    matrix = tfv1.Variable(tfv1.random.normal([2048, 2048]))
    product, session = (
        tfv1.matmul(matrix, matrix)[0, 0],
        tfv1.Session(config=Devices().session_config()),
    )
    session.run(matrix.initializer)
    rounds.serve(lambda: round(len([session.run(product) for _ in range(8)]) * 2 * 2048**3 / 1e9))


if __name__ == "__main__":
    start_tensorflow()
    {
        "vqvae": lambda: train("vqvae", work.VQVAE_STEPS, {}, "fashion-mnist"),
        "resnet": lambda: train("resnet", work.RESNET_STEPS, {"depth": 18}, work.photos()),
        "segmentation": lambda: train(
            "segmentation",
            work.SEGMENTATION_STEPS,
            {"image_shape": work.SEGMENTATION_SHAPE},
            batch=work.SMALL_BATCH,
        ),
        "detection": lambda: train(
            "detection",
            work.DETECTION_STEPS,
            {"image_shape": work.DETECTION_SHAPE},
            batch=work.SMALL_BATCH,
        ),
        "diffusion": lambda: train(
            "diffusion", work.DIFFUSION_STEPS, {}, "fashion-mnist", work.DIFFUSION_BATCH
        ),
        "evaluate": evaluate,
        "detr": detr,
        "export": export,
        "load": load,
        "matmul": matmul,
    }[sys.argv[1]]()
