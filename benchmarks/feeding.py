"""What the training process spends on each image that it is fed, under the ImageNet config.

The model is next to nothing, so the figure is that of loading, batching and feeding. It is the CPU
time of all the process's threads, of which holding the GIL is a part.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import launcher
from benchmarks.measuring import linked_photos, run_chosen
from launcher.compat.startup import start_tensorflow

_CONFIG = Path(__file__).parents[1] / "configs/resnet-imagenet.json"
_STEPS, _BATCH = 20, 256


def training_process(arguments: argparse.Namespace, folder: Path) -> None:
    os.environ["LAUNCHER_CACHE"] = str(folder / "cache")
    start_tensorflow()
    import tensorflow as tf
    import tensorpack

    from launcher.models.layers.linear import dense
    from launcher.models.resnet import ResNet

    epochs: list[tuple[float, float]] = []

    class Timer(tensorpack.Callback):
        def _before_epoch(self) -> None:
            self.started = time.process_time(), time.perf_counter()

        def _after_epoch(self) -> None:
            cpu, wall = self.started
            epochs.append((time.process_time() - cpu, time.perf_counter() - wall))

    class OnePixel(ResNet):
        def logits(self, images: tf.Tensor) -> tf.Tensor:
            pixel = tf.cast(images[:, 0, 0], tf.float32) / 255
            return dense("linear", pixel, self.settings.num_labels)

        def callbacks(self) -> list[tensorpack.Callback]:
            return [Timer()]

    data = linked_photos(arguments.photos, folder / "photos", 2000)
    short = [f"trainer.steps_per_epoch={_STEPS}", "trainer.max_epochs=6", "dataset.limit_val=2"]
    short.append("dataset.prevent_leaks=false")  # The photos are links to a few files.
    for title, assignments in {
        "Threads": ["trainer.worker_processes=false"],
        "Worker processes": [],
        "Worker processes and dataset.cache=256": ["dataset.cache=256"],
    }.items():
        epochs.clear()
        launcher.run(
            OnePixel, config=_CONFIG, set=short + assignments, data=data, dir=folder / title
        )
        cpu, wall = ([seconds / (_STEPS * _BATCH) for seconds in part] for part in zip(*epochs[1:]))
        print(
            f"{title}: {1e6 * statistics.median(cpu):.0f} µs of the training process an image "
            f"({1e6 * min(cpu):.0f} to {1e6 * max(cpu):.0f}), {1 / statistics.median(wall):,.0f} "
            "images/s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos", type=Path, required=True, help="class folders of ImageNet's JPEG files"
    )
    run_chosen([training_process], parser)
