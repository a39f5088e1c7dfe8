"""DETR (Carion et al. 2020): a transformer on a ResNet, whose queries each find one object.

It loads the files of transformers, and has that library's preprocessing and losses.
"""

import dataclasses
import math
import re
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
from PIL import Image
from pydantic import model_validator
from scipy.optimize import linear_sum_assignment

from launcher.config.schema import Config
from launcher.config.settings import TRAINING_ONLY, Count, Fraction, NonNegative, Settings
from launcher.config.trees import Tree, merge
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.boxes import Letterbox
from launcher.dataflows.examples import PLAIN, by_bands
from launcher.dataflows.instance_masks import Size
from launcher.models.backbones.hub_files import from_pytorch_layout, require
from launcher.models.backbones.registry import as_encoder, backbone_of
from launcher.models.backbones.settings import normalise
from launcher.models.base.context import Pretrained
from launcher.models.base.dataset_experiment import with_values
from launcher.models.base.tower import current_tower
from launcher.models.detectors.base import Detector, Losses, Truth
from launcher.models.layers.attention import attention, layer_norm
from launcher.models.layers.detection import SUPPRESSION, overlaps
from launcher.models.layers.encoder_decoder import encoder_strides
from launcher.models.layers.linear import conv, dense, side_of, to_float
from launcher.models.layers.regularization import dropout
from launcher.models.layers.variables import random_variable, scope
from launcher.models.recipes import Facts, ObjectSizes, detr_recipe

_EPSILON = 1e-5
_LONGEST_WAVE = 10_000

# transformers' names, and ours below decoder/.
_RENAMES = {
    r"model\.input_projection": "projection",
    r"model\.(en|de)coder\.layers\.(\d+)\.(.+)": r"\1coder\2/\3",
    r"model\.decoder\.layernorm": "norm",
    r"bbox_predictor\.layers\.(\d)": r"boxes\1",
    r"self_attn(_layer_|\.)": "self/",
    r"encoder_attn(_layer_|\.)": "cross/",
    r"final_layer_|mlp\.|(?<=\d/)(?=fc)": "mlp/",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o(ut)?_proj": "projection",
}
_BACKBONE = re.compile(r"model\.backbone\.(conv_encoder\.)?model\.")
_HUB_KEYS = {
    "d_model": "width",
    "encoder_attention_heads": "heads",
    "encoder_ffn_dim": "mlp_width",
    "encoder_layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "num_queries": "queries",
}
_PUBLISHED_SIZE = {"shortest_edge": 800, "longest_edge": 1333}


class DetrSettings(Settings):
    """The size and the losses of DETR. The defaults are the published ones."""

    width: Count = 256
    """The channels of a token. A multiple of 4 and of the heads."""
    heads: Count = 8
    """The number of attention heads."""
    mlp_width: Count = 2048
    """The hidden units of each layer's MLP."""
    encoder_layers: Count = 6
    """The transformer's layers on the image's cells."""
    decoder_layers: Count = 6
    """Its layers on the queries. Each has its own losses."""
    queries: Count = 100
    """The most objects that it can find in an image."""
    dropout: Annotated[Fraction, TRAINING_ONLY] = 0.1
    """The dropout of each residual branch."""
    l1_weight: Annotated[NonNegative, TRAINING_ONLY] = 5.0
    """The weight of the boxes' L1 distance, in the matching and in the loss."""
    giou_weight: Annotated[NonNegative, TRAINING_ONLY] = 2.0
    """That of their GIoU."""
    no_object_weight: Annotated[NonNegative, TRAINING_ONLY] = 0.1
    """The weight in the cross-entropy of a query that has no object."""

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        if self.width % self.heads or self.width % 4:
            raise ValueError(f"the width {self.width} should be a multiple of 4 and of the heads")
        return self


class ShortSide(Letterbox):
    """Resizes an image to the short side of `size`, or less to keep within its long side."""

    is_padded = False

    def description(self) -> dict[str, Any]:
        short, long = sorted(self.size)
        return {
            "resize": "bilinear",
            "fit": "keep the aspect ratio, and do not pad",
            "short_side": short,
            "longest_side": long,
            "steps": f"Resize the image, with antialiasing, to a short side of {short} pixels, or "
            f"less if its long side would exceed {long}. A batch holds images of one size.",
        }

    def __call__(self, image: Array) -> Array:
        size, bilinear = self.fitted(image.shape[:2])[::-1], Image.Resampling.BILINEAR
        return by_bands(image, lambda x: np.asarray(Image.fromarray(x).resize(size, bilinear)))

    def fitted(self, source: Size, factor: float = 1.0) -> Size:
        short, long = sorted(source)
        side = min(min(self.size), max(self.size) * short / long) * factor
        sides = max(round(side), 1), max(int(side * long / short), 1)  # as transformers rounds
        if short == long:
            return sides[0], sides[0]
        return sides if source[0] < source[1] else sides[::-1]


class Queries(NamedTuple):
    """The outputs of the decoder's last layer or, in training, of all its layers.

    Attributes:
        logits: [images, layers, queries, classes + 1]. The last class is no object.
        boxes: [images, layers, queries, 4]: the centre and the size, as shares of `sides`.
        sides: The input's width, height, width and height.
    """

    logits: tf.Tensor
    boxes: tf.Tensor
    sides: tf.Tensor


class Detr(Detector):
    """Takes images of any size. Nothing is padded, so a batch changes no image's boxes."""

    head = "^decoder/classes/"
    head_rate = 10.0  # New classes start from noise, beside a rate that suits trained layers.
    own_keys = ("detr",)
    fit = ShortSide
    hub_type = "detr"

    def network(self, images: tf.Tensor) -> Queries:
        settings, size, tower = self.settings, self.settings.detr, current_tower()
        # Its batches are too small for statistics of their own.
        with dataclasses.replace(
            tower, frozen=(*tower.frozen, "/bn/"), single_images=True
        ).active():
            stages = len(encoder_strides(settings))
            features = backbone_of(settings).features(normalise(images, settings), stages)[-1]
            cells = to_float(conv("decoder/projection", features, size.width, 1))
        with scope("decoder"):
            count, rows, columns = (side_of(cells, axis) for axis in range(3))
            cells = tf.reshape(cells, [count, rows * columns, size.width])
            places = _sines(rows, columns, size.width)
            for layer in range(size.encoder_layers):
                with scope(f"encoder{layer}"):
                    cells = self._mlp(self._attend("self", cells, places, cells, places))
            queries = random_variable("queries", [size.queries, size.width], ("normal", 1))
            x, layers = tf.zeros([count, size.queries, size.width]), []
            for layer in range(size.decoder_layers):
                with scope(f"decoder{layer}"):
                    x = self._attend("self", x, queries, x, queries)
                    layers.append(x := self._mlp(self._attend("cross", x, queries, cells, places)))
            x = layer_norm("norm", tf.stack(layers if tower.training else [x], 1), _EPSILON)
            y = tf.reshape(x, [-1, size.width])
            logits = tf.concat(
                [dense("classes", y, settings.num_labels), dense("nothing", y, 1)], 1
            )
            for layer in range(2):
                y = tf.nn.relu(dense(f"boxes{layer}", y, size.width))
            boxes = tf.sigmoid(to_float(dense("boxes2", y, 4)))
        logits, boxes = (
            tf.reshape(to_float(each), [-1, *x.shape[1:3], each.shape[1]])
            for each in (logits, boxes)
        )
        return Queries(logits, boxes, to_float(tf.gather(tf.shape(images), [2, 1, 2, 1])))

    def _attend(
        self, name: str, x: tf.Tensor, places: tf.Tensor, seen: tf.Tensor, seen_places: tf.Tensor
    ) -> tf.Tensor:
        with scope(name):
            heads = self.settings.detr.heads
            return self._added(x, attention(x + places, seen + seen_places, seen, heads))

    def _mlp(self, x: tf.Tensor) -> tf.Tensor:
        size = self.settings.detr
        with scope("mlp"):
            hidden = dense("fc1", tf.reshape(x, [-1, size.width]), size.mlp_width, "xavier")
            return self._added(x, dense("fc2", tf.nn.relu(hidden), size.width, "xavier"))

    def _added(self, x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        branch = tf.reshape(to_float(rows), [side_of(x, 0), side_of(x, 1), x.shape[2]])
        return layer_norm("norm", x + dropout(branch, self.settings.detr.dropout), _EPSILON)

    def matching(self, network: Queries, truth: Truth) -> tf.Tensor:
        """Return [images, layers, queries]: the object that each query is to learn, or -1."""
        size, boxes = self.settings.detr, network.boxes[..., None, :]
        classes = tf.one_hot(truth.labels, network.logits.shape[3])[:, None]
        distances, misfits = _box_losses(boxes, (truth.boxes / network.sides)[:, None, None])
        costs = size.l1_weight * distances + size.giou_weight * misfits
        costs -= tf.matmul(tf.nn.softmax(network.logits), classes, transpose_b=True)
        with tf.device("/device:CPU:0"):
            arguments = [tf.stop_gradient(costs), truth.labels, truth.kinds]
            owners = tf.numpy_function(_assigned, arguments, tf.int32, stateful=False)
        return tf.ensure_shape(owners, network.boxes.shape[:3])

    def losses(self, network: Queries, truth: Truth) -> Losses:
        """Return each loss, summed over the decoder's layers."""
        size, tower, nothing = self.settings.detr, current_tower(), self.settings.num_labels
        owners = self.matching(network, truth)
        boxes, labels, kinds = (
            tf.gather(x, tf.maximum(owners, 0), batch_dims=1) for x in truth[:3]
        )
        by_class = [*(truth.class_weights or [1.0] * nothing), size.no_object_weight]
        labels = tf.where(owners < 0, nothing, labels)
        weights = tf.gather(by_class, labels) * to_float((owners < 0) | tf.equal(kinds, PLAIN))
        entropy = -tf.reduce_sum(
            tf.one_hot(labels, nothing + 1) * tf.nn.log_softmax(network.logits), axis=3
        )
        box_weights = weights * to_float(owners >= 0)
        distances, misfits = _box_losses(network.boxes, boxes / network.sides)
        # A layer's mean over the towers' batches. All layers have the same weights in all.
        totals = tower.all_sum(tf.reduce_sum([weights[:, 0], box_weights[:, 0]], axis=[1, 2]))
        queries, objects = tf.unstack(tf.maximum(tf.stop_gradient(totals), 1) / tower.count)
        return {
            "class_loss": (1.0, tf.reduce_sum(weights * entropy) / queries),
            "l1_loss": (size.l1_weight, tf.reduce_sum(box_weights * distances) / objects),
            "box_loss": (size.giou_weight, tf.reduce_sum(box_weights * misfits) / objects),
        }

    def detections(self, network: Queries) -> dict[str, tf.Tensor]:
        """Give each query its most probable class. No box is suppressed."""
        settings = self.settings
        with tf.name_scope(SUPPRESSION):
            shares = tf.nn.softmax(network.logits[:, -1])[..., :-1]
            count = min(settings.max_detections, settings.detr.queries)
            scores, order = tf.math.top_k(tf.reduce_max(shares, 2), count)
            boxes = tf.clip_by_value(_corners(network.boxes[:, -1]), 0, 1) * network.sides
            boxes, classes = (
                tf.gather(x, order, batch_dims=1) for x in (boxes, tf.argmax(shares, 2, tf.int32))
            )
            is_kept = scores >= settings.min_score
            return {
                "boxes": boxes * to_float(is_kept)[..., None],
                "scores": scores * to_float(is_kept),
                "classes": tf.where(is_kept, classes, -1),
            }

    @staticmethod
    def recipe(facts: Facts, frame: tuple[int, ...], objects: ObjectSizes) -> Tree:
        return detr_recipe(facts, frame, objects)

    @staticmethod
    def fill_config(config: Config) -> Config:
        if config.trainer.xla:
            raise InputError("trainer.xla cannot compile DETR's matching. Set it to false.")
        if config.model.max_detections <= (queries := config.model.detr.queries):
            return config
        log.info("DETR finds at most %d objects in an image (model.detr.queries).", queries)
        return with_values(config, "model", max_detections=queries)

    @staticmethod
    def convert_weights(pretrained: Pretrained) -> Pretrained:
        hub, given = pretrained.hub_config, pretrained.weights
        require(
            pretrained,
            architectures=["DetrForObjectDetection"],
            activation_function="relu",
            position_embedding_type="sine",
            dilation=False,
            decoder_attention_heads=hub.get("encoder_attention_heads"),
        )
        of_resnet = {
            _BACKBONE.sub("", name): given[name] for name in given if _BACKBONE.match(name)
        }
        resnet = as_encoder(Pretrained(pretrained.name, "safetensors", of_resnet), {})
        try:
            weights = _transformer_weights(given)
            names = _class_names(hub.get("id2label"), len(weights["decoder/classes/b"]))
            model = _preprocessing(pretrained.hub_preprocessing or {})
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{pretrained.name}: is not a whole DETR ({error!r}). Fetch its files again."
            ) from error
        model |= {
            "architecture": "detr",
            "detr": {ours: hub[theirs] for theirs, ours in _HUB_KEYS.items() if theirs in hub},
            "num_labels": len(names),
            "max_detections": len(weights["decoder/queries"]),
            "min_score": 0.0,
            "score_threshold": 0.5,
        }
        config = {"model": model, "dataset": {"category_ids": list(range(len(names)))}}
        return dataclasses.replace(
            pretrained,
            weights=resnet.weights | weights,
            config=merge(resnet.config, config),
            class_names=names,
        )


def _sines(rows: tf.Tensor | int, columns: tf.Tensor | int, width: int) -> tf.Tensor:
    """Return [rows x columns, width]: waves of each cell's row, and then of its column."""
    channels = np.arange(width // 2)
    frequencies = (_LONGEST_WAVE ** (-(channels // 2) * 4 / width)).astype(np.float32)
    phases = (channels % 2 * math.pi / 2).astype(np.float32)

    def along(count: tf.Tensor | int) -> tf.Tensor:
        angles = to_float(tf.range(count) + 1) * (2 * math.pi / to_float(count))
        return tf.sin(angles[:, None] * frequencies + phases)

    y, x = tf.tile(along(rows)[:, None], [1, columns, 1]), tf.tile(along(columns), [rows, 1])
    return tf.concat([tf.reshape(y, [-1, width // 2]), x], 1)


def _corners(boxes: tf.Tensor) -> tf.Tensor:
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    return tf.concat([centres - halves, centres + halves], -1)


def _box_losses(boxes: tf.Tensor, corners: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the L1 distance, and 1 less the GIoU, of predicted boxes and true `corners`."""
    start, end = corners[..., :2], corners[..., 2:]
    distances = tf.reduce_sum(tf.abs(boxes - tf.concat([(start + end) / 2, end - start], -1)), -1)
    return distances, 1 - overlaps(_corners(boxes), corners, generalised=True)


def _assigned(costs: Array, labels: Array, kinds: Array) -> Array:
    """Pair queries with objects at the least cost. The plain objects choose first."""
    owners = np.full(costs.shape[:3], -1, np.int32)
    costs = np.nan_to_num(costs, posinf=0, neginf=0)  # The loss then reports the divergence.
    for image, layer in np.ndindex(costs.shape[:2]):
        own, is_plain = owners[image, layer], kinds[image] == PLAIN
        for objects in map(np.flatnonzero, (is_plain, ~is_plain & (labels[image] >= 0))):
            free = np.flatnonzero(own < 0)
            rows, columns = linear_sum_assignment(costs[image, layer][np.ix_(free, objects)])
            own[free[rows]] = objects[columns]
    return owners


def _transformer_weights(given: dict[str, Array]) -> dict[str, Array]:
    weights = {}
    for name in (name for name in given if not _BACKBONE.match(name)):
        place, _, kind = name.rpartition(".")
        for theirs, ours in _RENAMES.items():
            place = re.sub(theirs, ours, place, count=1)
        array = from_pytorch_layout(given[name])
        own = ("gamma", "beta") if place.endswith("norm") else ("W", "b")
        kind = own[kind == "bias"]
        if place == "class_labels_classifier":
            weights[f"decoder/classes/{kind}"] = np.ascontiguousarray(array[..., :-1])
            weights[f"decoder/nothing/{kind}"] = np.ascontiguousarray(array[..., -1:])
        elif place != "model.query_position_embeddings":
            weights[f"decoder/{place}/{kind}"] = array
    return weights | {"decoder/queries": given["model.query_position_embeddings.weight"]}


def _class_names(by_id: dict[str, str] | None, count: int) -> tuple[str, ...]:
    """Return distinct names. Some files call each id that COCO does not use N/A."""
    names = [str((by_id or {}).get(str(label), label)) for label in range(count)]
    return tuple(
        f"{name} {label}" if name in names[:label] else name for label, name in enumerate(names)
    )


def _preprocessing(given: dict[str, Any]) -> dict[str, Any]:
    size = given.get("size") or _PUBLISHED_SIZE
    if isinstance(size, int):  # as older files have it
        size = {"shortest_edge": size, "longest_edge": given.get("max_size", 1333)}
    pixels = {f"pixel_{key}": given.get(f"image_{key}") for key in ("mean", "std")}
    shape = [size["shortest_edge"], size["longest_edge"], 3]
    return {"image_shape": shape} | {key: value for key, value in pixels.items() if value}
