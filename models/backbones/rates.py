"""The learning rate of a backbone, relative to that of the head on top of it."""

from typing import Any

from launcher.models.backbones.registry import backbone_of


def rate_factor(variable: str, settings: Any) -> float:
    """Return what model.backbone_rate and model.layer_decay multiply a variable's rate by."""
    for below_head, block in enumerate(reversed(backbone_of(settings).blocks), 1):
        if variable.startswith(block.scopes):
            return settings.backbone_rate * settings.layer_decay**below_head
    return 1.0


def backbone_rates(backbone: str) -> dict[str, Any]:
    """Return the keys of `model` with which AdamW fine-tunes a backbone well.

    Networks with LayerNorm forget what they knew at a rate that suits those with BatchNorm.
    """
    if backbone in ("vit", "dinov2") or backbone.startswith("convnext"):
        return {"backbone_rate": 0.02, "layer_decay": 0.9}
    return {"backbone_rate": 1.0 if backbone == "resnet" else 0.3}
