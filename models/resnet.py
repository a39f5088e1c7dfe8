"""Image classification and regression with the ResNet family."""

import dataclasses
from typing import Annotated

import tensorflow as tf

from launcher import InputError
from launcher.config.settings import MUTABLE_ON_RESUME, NOT_LOADED
from launcher.models.backbones.registry import convert_backbone_weights
from launcher.models.base.context import Pretrained
from launcher.models.classifier import ClassificationSettings, Classifier


class ResNetSettings(ClassificationSettings):
    class_figures: Annotated[bool | None, MUTABLE_ON_RESUME, NOT_LOADED] = False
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

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        if not self.settings.num_labels:
            return super().serve(images)
        return self.task_head.serve(self.logits(images))

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        converted = convert_backbone_weights(pretrained)
        model = converted.config.get("model", {})
        if (
            converted.experiment in (None, "classifier")
            and model.get("backbone", "resnet") != "resnet"
        ):
            raise InputError(
                f"{converted.name}: is a {model['backbone']}. Use classifier, not resnet."
            )
        if converted.experiment != "classifier":
            return converted
        own = {key: value for key, value in model.items() if key in cls.Settings.model_fields}
        config = converted.config | {"model": own}
        return dataclasses.replace(converted, experiment="resnet", config=config)
