"""Image classification and regression with the ResNet family."""

from typing import Annotated

from launcher.config.settings import MUTABLE_ON_RESUME
from launcher.core.errors import InputError
from launcher.models.backbones.registry import convert_backbone_weights
from launcher.models.base.classification_settings import ClassificationSettings
from launcher.models.base.pretrained import Pretrained
from launcher.models.classifier import Classifier


class ResNetSettings(ClassificationSettings):
    class_figures: Annotated[bool | None, MUTABLE_ON_RESUME] = False
    """Also score each class, and draw the confusion matrix. null: for up to 100 classes."""

    @property
    def backbone(self) -> str:
        """The only backbone that this experiment takes."""
        return "resnet"


class ResNet(Classifier):
    """The classifier with a ResNet backbone, which trains by SGD at a constant rate by default."""

    Settings = ResNetSettings  # type: ignore[assignment]
    defaults = {
        "trainer": {
            "batch_size": 64,
            "max_epochs": 3,
            "optimizer": "momentum",
            "weight_decay": 1e-4,
        }
    }
    serves_features = False

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        converted = convert_backbone_weights(pretrained)
        if (backbone := converted.config.get("model", {}).get("backbone", "resnet")) != "resnet":
            raise InputError(f"{converted.name}: is a {backbone}. Use classifier, and not resnet.")
        return converted
