"""The base of detectors that predict more inside each box, from feature maps that all boxes share.

Each cell of the pyramid predicts a few more numbers, which say how to read those maps for its
object. They are read on a grid over a region around the box, so the work and the memory of a
detection do not grow with its size. Sampling is two matrix products, which have deterministic
gradients and which every export format has.
"""

from typing import ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from launcher import current_tower
from launcher.models.detection import Detection, S
from launcher.models.detectors.base import Losses, Truth
from launcher.models.detectors.pyramid import Network, head_branch
from launcher.models.layers.detection import SUPPRESSION, feature_pyramid
from launcher.models.layers.linear import conv, to_float
from launcher.models.layers.quantization import quantize_activation
from launcher.models.layers.variables import scope


class SharedMaps(NamedTuple):
    """Feature maps as [images, channels, rows, columns], and the side of one of their cells."""

    values: tf.Tensor
    stride: int

    def samplers(self, grid: "Grid") -> tuple[tf.Tensor, tf.Tensor]:
        """Return the matrices that interpolate the rows and the columns at a grid's places."""

        def matrix(places: tf.Tensor, count: int) -> tf.Tensor:
            cells = tf.minimum(tf.maximum(places / self.stride - 0.5, 0.0), count - 1.0)
            return tf.maximum(
                1 - tf.abs(cells[..., None] - np.arange(count, dtype=np.float32)), 0.0
            )

        return matrix(grid.y, self.values.shape[2]), matrix(grid.x, self.values.shape[3])


class Grid(NamedTuple):
    """The centres of side x side cells over each region, in the input's pixels: [..., side]."""

    x: tf.Tensor
    y: tf.Tensor

    @classmethod
    def over(cls, regions: tf.Tensor, side: int) -> "Grid":
        """Return the grids over boxes."""
        shares = (np.arange(side, dtype=np.float32) + 0.5) / side
        left, top, right, bottom = tf.split(regions, 4, axis=-1)
        return cls(left + (right - left) * shares, top + (bottom - top) * shares)


class Chosen(NamedTuple):
    """Some cells of each image: their boxes, which get no gradient, and their other numbers."""

    boxes: tf.Tensor
    numbers: tf.Tensor


class RegionDetection(Detection[S]):
    """A detector with shared maps. A subclass defines `widths`, `region_losses` and `regions`.

    Attributes:
        trained_objects: The most objects of an image that train the maps in one step. They are a
            random sample, which stands for all.
        trained_cells: How many of each one's cells do, the best first.
    """

    trained_objects: ClassVar[int]
    trained_cells: ClassVar[int]

    def widths(self) -> tuple[int, int]:
        """Return the number of shared maps, and of each cell's numbers."""
        raise NotImplementedError

    def region_losses(
        self,
        maps: SharedMaps,
        cells: Chosen,
        weights: tf.Tensor,
        boxes: tf.Tensor,
        truth: tf.Tensor,
    ) -> Losses:
        """Return each loss's weight, and its sum over all objects.

        Args:
            maps: The shared maps.
            cells: Those of each object, as [images, objects, cells, ...].
            weights: How much each of them counts. It is 0 for padding and crowds.
            boxes: The true ones, as [images, objects, 4].
            truth: The objects' masks or keypoints.
        """
        raise NotImplementedError

    def regions(self, maps: SharedMaps, cells: Chosen) -> dict[str, tf.Tensor]:
        """Return the served outputs for the cell of each detection: [images, detections, ...]."""
        raise NotImplementedError

    def losses(self, network: Network, truth: Truth, *more: tf.Tensor) -> Losses:
        targets = self.detector.targets(network, truth)
        (maps, numbers), most = self._head(network), self.trained_objects
        count = min(self.trained_cells, len(network.cells.strides))
        shares, places = tf.math.top_k(targets.shares[:, :most], count)
        objects = tf.reduce_sum(to_float(truth.labels >= 0), axis=1)[:, None, None]
        weights = tf.math.divide_no_nan(shares, tf.reduce_sum(shares, axis=2, keepdims=True))
        weights *= tf.reduce_sum(targets.shares[:, :most], 2, True) * tf.maximum(objects / most, 1)
        columns = tf.stop_gradient(network.cells.boxes), numbers
        cells = Chosen(*(tf.gather(x, places, batch_dims=1) for x in columns))
        boxes, details = truth.boxes[:, :most], to_float(more[0][:, :most])
        sums = self.region_losses(maps, cells, weights, boxes, details)
        own = {name: (weight, loss / truth.usual_count) for name, (weight, loss) in sums.items()}
        return self.detector.losses(network, truth, targets) | own

    def detections(self, network: Network) -> dict[str, tf.Tensor]:
        found, (maps, numbers) = super().detections(network), self._head(network)
        with tf.name_scope(f"regions/{SUPPRESSION}"):
            cells = Chosen(found["boxes"], tf.gather(numbers, found["cells"], batch_dims=1))
            is_real = to_float(found["classes"] >= 0)
            for name, x in self.regions(maps, cells).items():
                found[name] = x * is_real[(..., *[None] * (x.shape.rank - 2))]
            return found

    def report_more(self, served: dict[str, tf.Tensor], factors: tf.Tensor) -> None:
        current_tower().report(example=current_tower().example_ids)

    def _head(self, network: Network) -> tuple[SharedMaps, tf.Tensor]:
        """Build the shared maps, at twice the pyramid's resolution, and each cell's numbers."""
        settings, (channels, width), numbers = self.settings, self.widths(), []
        (stride, finest), *_ = network.pyramid.items()
        with scope("decoder"), scope("regions"):
            for level, x in network.pyramid.items():
                numbers.append(head_branch(f"stride{level}", x, width, settings))
            hiddens = max(settings.pyramid_channels // 2, 1)
            quantized = settings.quantization_aware
            fine = feature_pyramid([*network.finer, finest], hiddens, quantized)[0]
            maps = conv("output", fine, channels, 1, quantized=quantized)
            maps = to_float(quantize_activation("rounded", maps, quantized))
            maps = tf.transpose(maps, [0, 3, 1, 2])
        return SharedMaps(maps, stride >> len(network.finer)), tf.concat(numbers, axis=1)


def centres_and_sizes(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the x and y of each box's centre, and its width and height of at least a pixel."""
    start, end = boxes[..., :2], boxes[..., 2:]  # ONNX Runtime confuses two splits of one tensor.
    return (start + end) / 2, tf.maximum(end - start, 1.0)


def grown(boxes: tf.Tensor, margins: tf.Tensor) -> tf.Tensor:
    """Return boxes with a margin on all four sides."""
    centres, sizes = centres_and_sizes(boxes)
    return tf.concat([centres - sizes / 2 - margins, centres + sizes / 2 + margins], axis=-1)
