"""What a backbone gives to the model that is built on it."""

from typing import Any, ClassVar, NamedTuple, Protocol

import tensorflow as tf


class Block(NamedTuple):
    """One step of a backbone's depth, such as its stem or a residual block."""

    scopes: tuple[str, ...]  # how the names of its variables start
    stride: float  # of its output; infinite after global pooling


class Backbone(Protocol):
    """A network from images to feature maps, the finest first, or to one vector an image.

    An instance only describes the network. `features` or `pooled` builds it, in the current graph
    and scope.

    Attributes:
        strides: For each feature map, the side in pixels of one of its cells.
        channels: For each feature map, its number of channels.
        blocks: Its parts from input to output, for layer-wise learning rates and for a model that
            takes only the first feature maps.
        side_multiple: The height and the width of its input must be multiples of this.
        receptive_field: An upper bound on how many pixels outside its cell a feature depends on.
        sees_whole_image: Whether attention or global pooling inside it makes that bound void.
        pretrained_on_colour: Whether its published weights take three channels. As an encoder it
            is then given three, even for grey data.
    """

    strides: list[int]
    channels: list[int]
    blocks: list[Block]
    side_multiple: int
    receptive_field: int
    sees_whole_image: bool
    pretrained_on_colour: ClassVar[bool]

    def __init__(self, settings: Any) -> None:
        """Describe the network that the config's `model` section asks for."""

    def features(self, x: tf.Tensor, count: int | None = None) -> list[tf.Tensor]:
        """Build the network up to a feature map.

        Args:
            x: Normalised NHWC images.
            count: How many feature maps are wanted, or None for all.

        Returns:
            One NHWC feature map for each of the first `count` strides.
        """

    def pooled(self, x: tf.Tensor) -> tf.Tensor:
        """Build the whole network. Return the float32 vectors that a linear classifier takes."""
