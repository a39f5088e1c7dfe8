"""Indexed examples, the order in which a run takes them, and how their targets follow a warp.

A new target type is one more class with the members of `TargetType`.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from launcher.core.arrays import Array, derive_seed, digest, generator
from launcher.core.objects import Fetch
from launcher.dataflows.datasets.splits import evenly_spaced
from launcher.dataflows.instance_masks import InstanceMask, affine, moved_points

MatrixRow = tuple[float, float, float]
WarpWindow = tuple[float, float, float, float]  # top, left, height, width

IGNORED = -1  # the label of a pixel that counts in no loss and no metric

# The kinds of box. Finding a crowd or a difficult object, and missing it, both count for nothing.
# A crowd takes any number of detections inside it, and a difficult object only one that fits it.
PLAIN, CROWD, DIFFICULT = range(3)

_LEAST_VISIBLE = 0.3  # of its area; an object that a crop leaves less of becomes difficult

Example = tuple[Array, ...]  # one value for each of the model's inputs
# (position, count) -> the indices at those positions of the stream.
Order = Callable[[int, int], Array]


class Warp(NamedTuple):
    """An affine map from the pixels of a new image to those of its source.

    Attributes:
        matrix: Two rows, which give the source's x and y from the new image's (x, y, 1). Whole
            numbers are the centres of pixels.
        size: The height and width of the new image.
        reflect: True if the source is mirrored beyond its edges; False if nothing is there.
    """

    matrix: tuple[MatrixRow, MatrixRow]
    size: tuple[int, int]
    reflect: bool = False

    def forward(self) -> Array:
        """Return the 3x3 matrix that moves the source's points, counted from its corner."""
        to_source = np.array([*self.matrix, (0, 0, 1)])
        return affine(shift=(0.5, 0.5)) @ np.linalg.inv(to_source) @ affine(shift=(-0.5, -0.5))


def window_warp(window: WarpWindow, size: tuple[int, int], flipped: bool = False) -> Warp:
    """Return the warp that resizes a window of the source to `size`, and perhaps mirrors it."""
    top, left, height, width = window
    step_y, step_x = height / size[0], width / size[1]
    if flipped:
        left, step_x = left + width, -step_x
    matrix = (step_x, 0.0, left + (step_x - 1) / 2), (0.0, step_y, top + (step_y - 1) / 2)
    return Warp(matrix, size)


def rotation(degrees: float) -> Array:
    """Return the 2x2 matrix of a rotation."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cosine, -sine], [sine, cosine]])


def randomly_flipped(linear: Array, flip: str, rng: np.random.Generator) -> Array:
    """Return a warp's 2x2 matrix after the random flip and turns that dataset.flip allows."""
    if flip == "both":
        linear = linear @ np.linalg.matrix_power([[0, -1], [1, 0]], rng.integers(4))
    if flip != "none" and rng.random() < 0.5:
        linear = linear * [-1, 1]
    return linear


def by_bands(image: Array, function: Callable[..., Array], *arguments: Any, **named: Any) -> Array:
    """Return `function` of a grey or RGB image, or else of each band, with a channel axis."""
    if image.shape[2] == 3:
        return function(image, *arguments, **named)
    planes = (np.ascontiguousarray(band) for band in image.transpose(2, 0, 1))
    return np.dstack([function(plane, *arguments, **named) for plane in planes])


class TargetType(Protocol):
    """A kind of value that a model learns to predict from an image."""

    @property
    def plural(self) -> str:
        """What messages call several of them."""

    def follow(self, targets: Sequence[Array], warp: Warp) -> Sequence[Any]:
        """Move one example's targets as its image was moved.

        Args:
            targets: The targets of the source image. They are not modified.
            warp: The geometric transform that made the new image from the source.

        Returns:
            The targets of the new image, in the same order.
        """

    def batch(self, values: Sequence[Array]) -> Array:
        """Join the values that one target has in several examples.

        Args:
            values: One value for each example. The examples' images have the same shape.

        Returns:
            One array whose first axis is the example.
        """


class Label:
    """The whole image's class, row of labels or row of numbers, which no warp changes."""

    plural = "labels"

    def follow(self, targets: Sequence[Array], warp: Warp) -> Sequence[Array]:
        return targets

    def batch(self, values: Sequence[Array]) -> Array:
        return np.array(values)


class Mask:
    """A value for each pixel. A warp takes the nearest pixel's, and so never invents a label."""

    plural = "masks"

    def follow(self, targets: Sequence[Array], warp: Warp) -> Sequence[Array]:
        rows, columns = np.ogrid[: warp.size[0], : warp.size[1]]
        x, y = (np.floor(a * columns + b * rows + c + 0.5).astype(int) for a, b, c in warp.matrix)
        height, width = targets[0].shape
        inside = warp.reflect or ((x >= 0) & (x < width) & (y >= 0) & (y < height))
        nearest = _reflected(y, height) * width + _reflected(x, width)
        return [np.where(inside, mask.take(nearest), IGNORED) for mask in targets]

    def batch(self, values: Sequence[Array]) -> Array:
        return np.stack(values)


class Objects(NamedTuple):
    """The objects of one image.

    Attributes:
        boxes: float64 rows of left, top, right and bottom. (0, 0) is the image's top left corner,
            so a box around all of it is (0, 0, width, height).
        labels: The int32 class of each.
        kinds: PLAIN, CROWD or DIFFICULT for each, as int32.
        masks: The `InstanceMask` of each, if the target has masks.
        keypoints: float64 [objects, keypoints, (x, y, visibility)], if the target has keypoints.
        stated_areas: With keypoints, the area that the file gives each in the original, or 0.
    """

    boxes: Array
    labels: Array
    kinds: Array
    masks: Array | None = None
    keypoints: Array | None = None
    stated_areas: Array | None = None

    @classmethod
    def joined(cls, parts: Sequence["Objects"]) -> Self:
        """Return the objects of all `parts`, of which there is at least one."""
        return cls._make(None if each[0] is None else np.concatenate(each) for each in zip(*parts))

    def take(self, which: Array | slice) -> "Objects":
        """Return some of the objects."""
        return Objects._make(None if column is None else column[which] for column in self)

    def moved(self, boxes: Array, matrix: Array) -> "Objects":
        """Return the objects with new boxes, and with their masks and keypoints transformed."""
        masks, keypoints = self.masks, self.keypoints
        if masks is not None:
            masks = mask_column(mask.moved(matrix) for mask in masks)
        if keypoints is not None:
            moved = np.dstack([moved_points(keypoints, matrix), keypoints[..., 2]])
            keypoints = np.where(keypoints[..., 2:] > 0, moved, 0)
        return self._replace(boxes=boxes, masks=masks, keypoints=keypoints)

    def scaled(self, factors: Array) -> "Objects":
        """Return the objects in a resized image, given the factors of a box's four coordinates."""
        return self.moved(self.boxes * factors, affine(factors))


def mask_column(masks: Iterable[InstanceMask]) -> Array:
    """Return masks as an array of objects."""
    return np.fromiter(masks, object)


@dataclasses.dataclass(frozen=True)
class Boxes:
    """The arrays of `Objects`. A batch pads each with rows of `IGNORED`."""

    plural: str = "boxes"
    has_masks: bool = False
    has_keypoints: bool = False

    def follow(self, targets: Sequence[Any], warp: Warp, flip_idx: Sequence[int] = ()) -> Objects:
        """Move each object, cut its box to the new image, and drop those that are outside.

        A keypoint that is outside loses its label. A mirror swaps the keypoints by `flip_idx`.
        """
        objects, matrix = Objects(*targets), warp.forward()
        moved = moved_boxes(objects.boxes, warp)
        objects = objects.moved(moved, matrix)
        if (keypoints := objects.keypoints) is not None:
            if matrix[0, 0] * matrix[0, 1]:
                moved = _turned_boxes(targets[0], matrix, keypoints).clip(
                    np.tile(moved[:, :2], 2), np.tile(moved[:, 2:], 2)
                )
            if flip_idx and np.linalg.det(matrix) < 0:
                keypoints = keypoints[:, list(flip_idx)]
            is_seen = (keypoints[..., :2] >= 0) & (keypoints[..., :2] <= warp.size[::-1])
            objects = objects._replace(keypoints=keypoints * is_seen.all(axis=2, keepdims=True))
        inside = moved.clip(0, warp.size[::-1] * 2)
        is_cut_off = (areas(inside) < _LEAST_VISIBLE * areas(moved)) & (objects.kinds == PLAIN)
        kinds = np.where(is_cut_off, np.int32(DIFFICULT), objects.kinds)
        return objects._replace(boxes=inside, kinds=kinds).take(areas(inside) > 0)

    def batch(self, values: Sequence[Array]) -> Array:
        most = max(1, *map(len, values))
        return np.stack([padded(value, most) for value in values])


LABEL: TargetType = Label()
MASK: TargetType = Mask()
BOXES = Boxes()
INSTANCES = Boxes("instance masks", has_masks=True)
KEYPOINTS = Boxes("keypoints", has_keypoints=True)
ANY_OBJECTS = Boxes("boxes", has_masks=True, has_keypoints=True)  # whichever the data has


def _turned_boxes(boxes: Array, matrix: Array, keypoints: Array) -> Array:
    """Return the boxes around each box's rotated inner ellipse and its moved keypoints.

    The box around a box's rotated corners is up to twice its area (Kalra et al. 2021).
    """
    centres = moved_points((boxes[:, :2] + boxes[:, 2:]) / 2, matrix)
    halves = np.sqrt(np.square((boxes[:, 2:] - boxes[:, :2]) / 2) @ np.square(matrix[:2, :2]).T)
    points = np.where(keypoints[..., 2:] > 0, keypoints[..., :2], centres[:, None])
    low, high = points.min(axis=1), points.max(axis=1)
    return np.hstack([np.minimum(centres - halves, low), np.maximum(centres + halves, high)])


def areas(boxes: Array) -> Array:
    """Return the area of each box. It is 0 where left and right, or top and bottom, are swapped."""
    return np.maximum(boxes[:, 2:] - boxes[:, :2], 0).prod(axis=1)


def moved_boxes(boxes: Array, warp: Warp) -> Array:
    """Return the smallest boxes in a warp's new image that hold those of its source."""
    matrix = np.array(warp.matrix)
    corners = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] - 0.5  # a warp counts pixels' centres
    moved = (corners - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T + 0.5
    return np.hstack([moved.min(axis=1), moved.max(axis=1)])


def padded(rows: Array, count: int) -> Array:
    """Return `count` rows: these, and then rows of `IGNORED`."""
    filling = np.full((count - len(rows), *rows.shape[1:]), IGNORED, rows.dtype)
    return np.concatenate([rows, filling])


def _reflected(coordinates: Array, size: int) -> Array:
    period = max(2 * size - 2, 1)
    return np.minimum(coordinates % period, -coordinates % period)


class Examples(abc.ABC):
    """Examples that can be loaded in any order, from any thread.

    That is what lets a run resume by seeking. A subclass defines `__len__` and `load`.
    """

    # If set, an example is an image followed by targets of this type. Otherwise it is plain arrays.
    target_type: ClassVar[TargetType | None] = None
    # Whether `load` is known to work in a forked process.
    can_fork: ClassVar[bool] = False

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def load(self, index: int, rng: np.random.Generator) -> Any:
        """Load one example.

        Args:
            index: Which example, from 0 to `len(self) - 1`.
            rng: The only source of randomness that may be used.

        Returns:
            One value for each of the model's inputs, without a batch axis: in their order, or as a
            dict by their names. With an own `collate`, it may be anything.
        """

    def collate(self, examples: Sequence[Any]) -> Any:
        """Join examples into a batch. Override it for other padding, or to batch other objects.

        By default values are stacked. Where an input's shape has None, training pads them at the
        end, with zeros or empty text, and evaluation batches only examples of one shape.

        Args:
            examples: What `load` returned for each.

        Returns:
            One array for each input, in their order or by name. Its first axis is the examples.
        """
        first, *others = zip(*examples)
        join = self.target_type.batch if self.target_type else np.stack
        return [np.stack(first), *(join(column) for column in others)]

    def batch_key(self, example: Any) -> object:
        """Return what the examples of an evaluation's batch must share."""
        return [np.shape(value) for value in (example[:1] if self.target_type else example)]

    def load_many(self, indices: Array) -> Example | None:
        """Return a whole batch at once if that needs no randomness and is faster, or else None."""
        return None

    def fetches(self, index: int) -> Sequence[Fetch]:
        """Return the work that brings an example's files from a bucket, ahead of its `load`."""
        return ()

    def order(self, seed: int) -> Order:
        """Return the training order. By default each pass is a new permutation."""
        return shuffled(len(self), seed)

    def name(self, index: int) -> str:
        """Return the name of an example, for errors and predictions."""
        return str(index)

    def fingerprint(self) -> str:
        """Return a digest that changes with the data: by default, of the length and 16 examples."""
        sample = [
            self.load(index, generator("fingerprint", index))
            for index in evenly_spaced(len(self), 16)
        ]
        if has_own_collate(self):
            sample = [self.collate([example]) for example in sample]
        return digest(str(len(self)), *(part for example in sample for part in _parts(example)))


def has_own_collate(examples: Examples) -> bool:
    """Return whether the class overrides `collate`."""
    return type(examples).collate is not Examples.collate


def _parts(example: Any) -> Iterator[Array | str]:
    values = [example[name] for name in sorted(example)] if isinstance(example, dict) else example
    for array in map(np.asarray, values):
        yield repr(array.tolist()) if array.dtype.hasobject else array


def shuffled(size: int, seed: int) -> Order:
    """Return an order in which each pass is a new permutation. A batch may span two passes."""

    @functools.lru_cache(maxsize=2)
    def permutation(number: int) -> Array:
        return generator("pass", seed, number).permutation(size)

    def order(position: int, count: int) -> Array:
        passes, offsets = np.divmod(np.arange(position, position + count), size)
        return np.concatenate(
            [
                permutation(number)[offsets[passes == number]]
                for number in np.unique(passes).tolist()
            ]
        )

    return order


def evenly_by_class(labels: Array, seed: int) -> Order:
    """Return an order that takes the classes in shuffled turns, and each in shuffled passes."""
    members = _by_class(labels)
    turns = shuffled(len(members), derive_seed("turns", seed))
    passes = [shuffled(len(own), derive_seed("class", seed, k)) for k, own in enumerate(members)]

    def order(position: int, count: int) -> Array:
        drawn = enumerate(turns(position, count).tolist(), position)
        return np.array([members[own][passes[own](k // len(members), 1)[0]] for k, own in drawn])

    return order


def _by_class(labels: Array) -> list[Array]:
    """Return the indices of each class that occurs."""
    by_label = np.argsort(labels, kind="stable")
    return np.split(by_label, np.flatnonzero(np.diff(labels[by_label])) + 1)


def class_balanced(labels: Array, classes: int, per_class: int, seed: int) -> Order:
    """Return an order whose batches hold `per_class` examples of each of `classes` classes.

    A class with fewer examples repeats some. A class with one example has no positive pair, and is
    left out.
    """
    members = [group for group in _by_class(labels) if len(group) > 1]
    size = classes * per_class

    @functools.lru_cache(maxsize=2)
    def batch(number: int) -> Array:
        rng = generator("balanced", seed, number)
        groups = [members[chosen] for chosen in rng.choice(len(members), classes, replace=False)]
        drawn = [rng.choice(group, min(per_class, len(group)), replace=False) for group in groups]
        return np.concatenate([np.resize(indices, per_class) for indices in drawn])

    return lambda position, count: np.array(
        [batch(k // size)[k % size] for k in range(position, position + count)]
    )
