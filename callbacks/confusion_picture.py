"""The picture of a confusion matrix, for images/, TensorBoard and the report."""

import warnings
from collections.abc import Sequence

import numpy as np

from launcher.core.arrays import Array

_MOST_NUMBERED, _MOST_NAMED, _LONGEST_NAME = 20, 100, 24


def confusion_picture(matrix: Array, names: Sequence[str]) -> Array:
    """Draw the counts, with a row for each true class, shaded by their share of the row."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    count = len(names)
    inches = min(3 + 0.3 * count, 12)
    figure = Figure(figsize=(inches, inches), dpi=90, layout="constrained")
    axes, shares = figure.subplots(), matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xlabel="predicted", ylabel="true")
    if count <= _MOST_NAMED:
        # The label tells classes apart whose names are cut off, or in a script that the font lacks.
        labels = [
            name if name == str(label) else f"{label} {name[:_LONGEST_NAME]}"
            for label, name in enumerate(names)
        ]
        size = 8 if count <= 50 else 6
        axes.set_xticks(range(count), labels, rotation=90, fontsize=size, parse_math=False)
        axes.set_yticks(range(count), labels, fontsize=size, parse_math=False)
    for row, column in np.argwhere(matrix) if count <= _MOST_NUMBERED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        number = f"{matrix[row, column]:.0f}"
        axes.text(column, row, number, color=colour, ha="center", va="center", fontsize=7)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of missing glyphs
        canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
