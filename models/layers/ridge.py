"""Fitting a linear layer to frozen features in closed form, by ridge regression.

Leave-one-out predictions, which also have a closed form, choose the penalty and the logits' scale.
"""

from collections.abc import Callable

import numpy as np

from launcher.core.arrays import Array

_PENALTIES = np.geomspace(1e-4, 1e2, 25)  # times the features' total variance
_SCALES = np.geomspace(0.5, 32, 25)


def fit_linear(
    features: Array, targets: Array, loss: Callable[[Array], float] | None = None
) -> tuple[Array, Array]:
    """Return the matrix and the bias that predict `targets` from `features`, a row an example.

    Args:
        features: [examples, inputs].
        targets: [examples, outputs].
        loss: For targets of 0 and 1, the loss of logits. The outputs are then centred on 0.5, and
            are scaled to minimise it.
    """
    x, y = features.astype(np.float64), targets.astype(np.float64)
    x_mean, y_mean = x.mean(0), y.mean(0)
    left, singular, right = np.linalg.svd(x - x_mean, full_matrices=False)
    projected, squares = left.T @ (y - y_mean), singular**2
    left_squares = left**2

    def left_out(penalty: float) -> Array:
        shrinkage = squares / (squares + penalty)
        leverage = left_squares @ shrinkage + 1 / len(x)
        residuals = y - y_mean - left @ (shrinkage[:, None] * projected)
        return y - residuals / np.maximum(1 - leverage, 1e-12)[:, None]

    penalties = _PENALTIES * (squares.sum() / len(x) or 1.0)
    penalty = min(penalties, key=lambda penalty: np.square(left_out(penalty) - y).sum())
    matrix = right.T @ ((singular / (squares + penalty))[:, None] * projected)
    bias = y_mean - x_mean @ matrix
    if loss:
        outputs = left_out(penalty) - 0.5
        scale = min(_SCALES, key=lambda scale: loss(scale * outputs))
        matrix, bias = scale * matrix, scale * (bias - 0.5)
    return matrix.astype(np.float32), bias.astype(np.float32)
