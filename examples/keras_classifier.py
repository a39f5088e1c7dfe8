"""A Keras 3 model: python -m launcher run examples/keras_classifier.py:KerasClassifier"""

import keras
import tensorflow as tf
from keras import layers

from launcher import ImageExperiment, KerasModel, Mean, ModelSettings, current_tower


class Settings(ModelSettings):
    num_labels: int | None = None
    """The number of classes. null: what the data has."""
    width: int = 16
    """Channels of the first convolution."""


class KerasClassifier(ImageExperiment):
    Settings = Settings
    defaults = {"trainer": {"batch_size": 64, "max_epochs": 4, "schedule": {"type": "cosine"}}}
    best_metric, best_mode = "accuracy", "max"
    head = ("/logits/",)

    def network(self) -> keras.Model:
        images = keras.Input(self.settings.image_shape)
        x = layers.RandomFlip("horizontal")(layers.Rescaling(1 / 255)(images))
        for level in range(3):
            x = layers.Conv2D(self.settings.width << level, 3, 2, "same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
        x = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(x))
        decay = keras.regularizers.L2(1e-4)
        logits = layers.Dense(self.settings.num_labels, kernel_regularizer=decay, name="logits")(x)
        return keras.Model(images, logits)

    def build_graph(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        logits = KerasModel(self.network)(tf.cast(images, tf.float32))
        loss = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        right = tf.equal(tf.argmax(logits, 1, tf.int32), labels)
        current_tower().report(logits=logits, loss=loss, accuracy=tf.cast(right, tf.float32))
        return tf.reduce_mean(loss)  # the launcher adds the regulariser

    def metrics(self) -> list[Mean]:
        return [Mean("accuracy", "loss")]
