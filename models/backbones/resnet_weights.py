"""ResNet weights from elsewhere: their names in ours, and the config that they imply."""

import dataclasses
import re
from typing import Any

from launcher.core.arrays import Array, Weights
from launcher.dataflows.datasets.splits import numbered
from launcher.dataflows.datasets.wnids import all_wnids
from launcher.models.backbones.settings import BLOCKS, BOTTLENECK_DEPTHS
from launcher.models.backbones.transformers_files import from_transformers, require
from launcher.models.base.context import Pretrained

_NORM = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "mean/EMA",
    "running_var": "variance/EMA",
}
_LAYER = {"weight": "W", "bias": "b"}
_PYTORCH_NAME = re.compile(
    r"(?:layer([1-4])\.([0-9]+)\.)?(conv[1-3]|bn[1-3]|downsample\.[01]|se\.fc[12]|fc)\.(\w+)"
)
_TRANSFORMERS_NAME = re.compile(
    r"(?:embedder\.embedder|encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut))"
    r"\.(convolution|normalization)\.(\w+)"
)
_TIMM_ARCHITECTURE = re.compile(r"(tv_|gluon_|ssl_|swsl_)?(se)?(resnet[0-9]+|resnext[0-9]+_32x4d)")

_ZOO = {
    "padding": "same",
    "channel_order": "bgr",
    "interpolation": "opencv-cubic",
    "crop_share": 0.875,
}
_TORCHVISION = {
    "padding": "even",
    "channel_order": "rgb",
    "interpolation": "bilinear",
    "crop_share": 0.875,
}


def convert_resnet_weights(pretrained: Pretrained) -> Pretrained | None:
    """Convert a ResNet's weights, or return None if these are another network's.

    An .npz or a bare checkpoint is read as tensorpack's zoo's, and a .safetensors as timm's,
    torchvision's or transformers'.
    """
    weights, model, config = pretrained.weights, dict(_ZOO), pretrained.hub_config
    if config.get("model_type", "resnet") != "resnet":
        return None
    if not _TIMM_ARCHITECTURE.fullmatch(str(config.get("architecture") or "resnet18")):
        return None
    if pretrained.format == "safetensors":
        weights = dict(
            _from_pytorch(_as_in_torchvision(name), array)
            for name, array in weights.items()
            if "num_batches" not in name
        )
        model = _TORCHVISION | _from_timm(pretrained)
    if not (architecture := _architecture(weights)):
        return None
    model = architecture | model
    if "model_type" in config:
        require(
            pretrained,
            hidden_act="relu",
            downsample_in_first_stage=False,
            downsample_in_bottleneck=False,
        )
        return from_transformers(pretrained, weights, model, architecture["image_shape"][2])
    count = model.get("num_labels")
    names = pretrained.hub_config.get("label_names")
    if not (isinstance(names, list) and len(names) == count):
        names = all_wnids() if count == 1000 else ()
    class_names = tuple(map(str, names)) if tuple(names) != numbered(len(names)) else ()
    return dataclasses.replace(
        pretrained, weights=weights, config={"model": model}, class_names=class_names
    )


def _as_in_torchvision(name: str) -> str:
    """Return torchvision's name for a parameter of transformers' ResNet. Others keep theirs."""
    if not (match := _TRANSFORMERS_NAME.fullmatch(name.removeprefix("resnet."))):
        return name.replace("classifier.1.", "fc.")
    stage, block, layer, module, kind = match.groups()
    is_norm = module == "normalization"
    own = f"{'bn' if is_norm else 'conv'}{int(layer or 0) + 1}"
    if stage is None:
        return f"{own}.{kind}"
    inner = f"downsample.{int(is_norm)}" if layer is None else own
    return f"layer{int(stage) + 1}.{block}.{inner}.{kind}"


def _from_pytorch(name: str, array: Array) -> tuple[str, Array]:
    """Return our name for a PyTorch parameter, and its array in TensorFlow's layout."""
    match = _PYTORCH_NAME.fullmatch(name.removeprefix("module."))
    if not match:
        return name, array
    group, block, layer, kind = match.groups()
    is_norm = layer.startswith("bn") or layer == "downsample.1"
    if group:
        inner = (
            "convshortcut"
            if layer.startswith("downsample")
            else layer.replace("bn", "conv").removeprefix("se.")
        )
        place = f"group{int(group) - 1}/block{block}/{inner}"
    else:
        place = "linear" if layer == "fc" else "conv0"
    if array.ndim == 4 and not layer.startswith("se."):
        array = array.transpose(2, 3, 1, 0)
    elif array.ndim > 1:
        array = array.reshape(len(array), -1).T
    if is_norm:
        return f"{place}/bn/{_NORM.get(kind, kind)}", array
    return f"{place}/{_LAYER.get(kind, kind)}", array


def _from_timm(pretrained: Pretrained) -> dict[str, Any]:
    """Return the preprocessing keys that timm's config.json gives, if there is one."""
    given = pretrained.hub_config.get("pretrained_cfg")
    if not isinstance(given, dict):
        return {}
    names = {
        "crop_pct": "crop_share",
        "interpolation": "interpolation",
        "mean": "pixel_mean",
        "std": "pixel_std",
    }
    model = {ours: given[theirs] for theirs, ours in names.items() if theirs in given}
    size = given.get("input_size")
    if isinstance(size, list):
        model["image_shape"] = [*size[1:], *size[:1]]
    return model


def _architecture(weights: Weights) -> dict[str, Any]:
    """Return the keys of the nearest ResNet, so that its missing variables can be listed later."""
    found = filter(None, (re.match(r"group(\d+)/block(\d+)/", key) for key in weights))
    blocks = [(int(match[1]), int(match[2])) for match in found]
    if not blocks:
        return {}
    counts = [
        max((block + 1 for group, block in blocks if group == number), default=0)
        for number in range(4)
    ]
    bottleneck = any("/conv3/" in key for key in weights)
    depth = min(
        (depth for depth in BLOCKS if (depth in BOTTLENECK_DEPTHS) == bottleneck),
        key=lambda depth: sum(abs(have - need) for have, need in zip(counts, (*BLOCKS[depth], 0))),
    )
    middle, first, head = (
        weights.get(key) for key in ("group0/block0/conv2/W", "conv0/W", "linear/W")
    )
    marks = {
        "preact": any("/bnlast/" in key for key in weights),
        "se": any("/fc1/" in key for key in weights),
        "resnext": bottleneck and middle is not None and middle.shape[2:3] != middle.shape[3:],
    }
    side = 224 if len(BLOCKS[depth]) == 4 else 32
    channels = 1 if first is not None and first.shape[2:3] == (1,) else 3
    mode = next((mode for mode in marks if marks[mode]), "resnet")
    model = {"depth": depth, "mode": mode, "image_shape": [side, side, channels]}
    if head is not None and head.ndim:
        model["num_labels"] = head.shape[-1]
    return model
