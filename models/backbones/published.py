"""Which published architectures load, and examples of their weights. It needs no TensorFlow."""

import difflib
import re
from typing import Any, NamedTuple

from launcher.core.console import log
from launcher.core.errors import InputError

# timm's convolutional networks other than ResNets, and the backbone that each one is. With tf_
# before its name, a network has TensorFlow's padding and BatchNorm epsilon.
TIMM_BACKBONES = {
    "mobilenetv2_100": "mobilenet_v2",
    **{f"mobilenetv2_{n:03d}": f"mobilenet_v2_{n / 100}" for n in (35, 50, 75, 140)},
    **{
        f"mobilenetv3_{size}_{width}": f"mobilenet_v3_{size}{suffix}"
        for size in ("small", "large")
        for width, suffix in (("100", ""), ("075", "_0.75"))
    },
    **{f"efficientnet_b{n}": f"efficientnet_b{n}" for n in range(8)},
    **{f"efficientnetv2_{n}": f"efficientnet_v2_{n}" for n in ("b0", "b1", "b2", "b3", *"sml")},
    **{f"convnext_{n}": f"convnext_{n}" for n in ("tiny", "small", "base", "large", "xlarge")},
}
TIMM_RESNET = re.compile(
    r"(tv_|gluon_|ssl_|swsl_)?(se)?(resnet(18|34|50|101|152)d?|resnext(50|101)d?_32x(4|8|16|32)d)"
    r"|wide_resnet(50|101)_2"
)
TIMM_VIT = re.compile(
    r"(vit|deit|deit3)_(tiny|small|medium|base|large)(_distilled)?_patch[0-9]+"
    r"_(224|384|(reg4_)?dinov2)"
)
TRANSFORMERS_VITS = ("vit", "dinov2", "dinov2_with_registers")

# timm's arguments that change only what the weights' shapes show, or only training.
_HARMLESS_ARGUMENTS = {"img_size", "in_chans", "num_classes", "drop_rate", "drop_path_rate"}


class Example(NamedTuple):
    """Published weights that load."""

    family: str
    name: str  # on the Hugging Face Hub
    millions: float  # of parameters
    top1: float | None = None  # in per cent on ImageNet, from timm's results-imagenet.csv
    side: int = 224  # of the images of that figure


EXAMPLES = (
    Example("ResNet", "timm/resnet18.a1_in1k", 11.7, 73.2, 288),
    Example("ResNet", "timm/resnet50.a1_in1k", 25.6, 81.2, 288),
    Example("ResNet-D", "timm/resnet50d.ra2_in1k", 25.6, 81.4, 288),
    Example("Wide ResNet", "timm/wide_resnet50_2.tv2_in1k", 68.9, 81.6),
    Example("SE-ResNet", "timm/seresnet50.ra2_in1k", 28.1, 81.3, 288),
    Example("ResNeXt", "timm/resnext50_32x4d.tv2_in1k", 25.0, 81.2),
    Example("MobileNetV2", "timm/mobilenetv2_100.ra_in1k", 3.5, 73.0),
    Example("MobileNetV3", "timm/mobilenetv3_small_100.lamb_in1k", 2.5, 67.7),
    Example("MobileNetV3", "timm/mobilenetv3_large_100.ra_in1k", 5.5, 75.8),
    Example("EfficientNet", "timm/efficientnet_b0.ra_in1k", 5.3, 77.7),
    Example("EfficientNetV2", "timm/tf_efficientnetv2_b0.in1k", 7.1, 78.4),
    Example("ConvNeXt", "timm/convnext_tiny.fb_in1k", 28.6, 82.7, 288),
    Example("ViT", "timm/vit_small_patch16_224.augreg_in21k_ft_in1k", 22.1, 81.4),
    Example("DeiT", "timm/deit_small_distilled_patch16_224.fb_in1k", 22.4, 81.2),
    Example("DeiT III", "timm/deit3_small_patch16_224.fb_in1k", 22.1, 81.4),
    Example("DINOv2", "facebook/dinov2-small", 22.1),
    Example("DINOv2, registers", "timm/vit_small_patch14_reg4_dinov2.lvd142m", 22.1),
)


def timm_architecture(hub_config: dict[str, Any]) -> str:
    """Return the architecture in timm's config.json, or "" for any other file."""
    return "" if hub_config.get("model_type") else str(hub_config.get("architecture") or "")


def check_architecture(name: str, hub_config: dict[str, Any]) -> None:
    """Refuse weights whose config.json names a network that is none of the backbones."""
    timm, kind = timm_architecture(hub_config), hub_config.get("model_type")
    is_known = (
        timm.removeprefix("tf_") in TIMM_BACKBONES
        or TIMM_RESNET.fullmatch(timm)
        or TIMM_VIT.fullmatch(timm)
        or kind in ("resnet", *TRANSFORMERS_VITS)
    )
    if not (timm or kind):
        return
    if not is_known:
        problem = "which is not supported"
    elif timm and (changes := _changes(hub_config)):
        problem = f"with {changes}, which is not supported"
    else:
        return
    raise InputError(
        f"{name}: is a {timm or kind}, {problem}. The nearest that loads is "
        f"hf:{_nearest(str(timm or kind))}. To see the others: python -m launcher list --weights"
    )


def _changes(config: dict[str, Any]) -> str:
    """Name the keys by which timm's config.json departs from its architecture."""
    given = config.get("model_args")
    changed = dict(given) if isinstance(given, dict) else {}
    usual = "token" if TIMM_VIT.fullmatch(config["architecture"]) else "avg"
    if (pooling := changed.pop("global_pool", config.get("global_pool")) or usual) != usual:
        changed["global_pool"] = pooling
    return ", ".join(f"{key} {changed[key]}" for key in changed if key not in _HARMLESS_ARGUMENTS)


def _nearest(architecture: str) -> str:
    names = {re.split("[/.]", example.name)[1]: example.name for example in EXAMPLES}
    return names[difflib.get_close_matches(architecture[:100], names, n=1, cutoff=0)[0]]


def suggest_weights() -> None:
    """Name the --load line that would do better than random weights."""
    log.info(
        "This trains from random weights. On photos, --load hf:%s does far better.",
        EXAMPLES[0].name,
    )
