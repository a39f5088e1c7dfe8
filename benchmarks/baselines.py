"""What a pixelcnn and an embedding must beat, on the data and the codes of a pixelcnn RUN."""

import argparse

import numpy as np

from launcher.assembly.request import Request
from launcher.compat.startup import start_tensorflow
from launcher.core import console
from launcher.core.arrays import Array
from launcher.dataflows.datasets.splits import Purpose

_PRIOR_COUNTS = (0.01, 0.1, 0.5, 1)  # added to each bin; the baseline gets the best


def histogram_loss(
    train: tuple[Array, ...], val: tuple[Array, ...], classes: int, codes: int
) -> float:
    """Nats a code under a histogram for each class and position. A split is (codes, labels)."""

    def bins(grids: Array, labels: Array) -> tuple[Array, ...]:
        return labels[:, None], np.arange(grids[0].size), grids.reshape(len(grids), -1)

    counts = np.zeros((classes, train[0][0].size, codes))
    np.add.at(counts, bins(*train), 1)
    smoothed = (counts + prior for prior in _PRIOR_COUNTS)
    return min(
        -np.log(counts / counts.sum(2, keepdims=True))[bins(*val)].mean() for counts in smoothed
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN")
    run = parser.parse_args().run
    with console.captured():
        start_tensorflow()
        from launcher.callbacks.metrics.labels import nearest_is_alike
        from launcher.inference.trained import open_trained

        model = open_trained(run, Request(), Purpose.TRAIN).model
        train, val = (
            flow.load_many(np.arange(len(flow))) for flow in map(model.dataflow, (True, False))
        )
    loss = histogram_loss(train, val, model.settings.num_labels, model.settings.num_embeddings)
    pixels = np.stack([model.data.val.image(index).ravel() for index in range(len(model.data.val))])
    print(f"a histogram of codes for each class and position: loss {loss:.4f}")
    print(f"raw pixels: recall_at_1 {nearest_is_alike(pixels, val[1]).mean():.4f}")


if __name__ == "__main__":
    main()
