"""The moments of each BatchNorm's input over training batches, for precise BatchNorm."""

import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array, Weights
from launcher.core.graph_keys import BATCH_MOMENTS
from launcher.engine.plan import ResolvedPhase
from launcher.engine.run import Run
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower


def batch_moments(
    run: Run, phase: ResolvedPhase, weights: Weights, position: int
) -> Iterator[dict[str, Array]]:
    """Yield each BatchNorm's [mean, variance] for this host's micro-batches after `position`."""
    model, layout = run.model, run.layout(phase)
    size = layout.microbatch_size

    def moments(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        tf.compat.v1.get_default_graph().clear_collection(BATCH_MOMENTS)  # another device's
        model.build_graph(*(tf.ensure_shape(x, [size, *x.shape[1:]]) for x in inputs))
        return dict(tf.compat.v1.get_collection(BATCH_MOMENTS))

    def microbatches() -> Iterator[tuple[Array, list[Array]]]:
        batches = run.train.batches(layout, position, aside=True)
        count = layout.accumulation_steps * layout.towers
        for number, batch in enumerate(
            itertools.islice(batches, run.settings.precise_batch_norm_steps)
        ):
            columns = [number * layout.batch_size + layout.batch_indices(), *batch]
            for numbers, *arrays in zip(*(np.split(column, count) for column in columns)):
                yield numbers, arrays

    tower = Tower(seed=run.settings.seed, training=True, size=size, frozen=phase.freeze)
    predictor = Predictor(moments, weights, model.devices, tower, model.get_input_signature())
    try:
        yield from (found for _, found in predictor.map(microbatches()))
    finally:
        predictor.close()
