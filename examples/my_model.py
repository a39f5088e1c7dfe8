"""An experiment of your own: python -m launcher run examples/my_model.py:MyModel"""

import tensorflow as tf
from tensorpack import Conv2D, FullyConnected, MaxPooling

from launcher import ImageExperiment, Mean, ModelSettings, current_tower


class MySettings(ModelSettings):
    num_labels: int | None = None
    """The number of classes. Empty: what the data has."""
    num_hiddens: int = 16
    """Channels of the first convolution."""
    dropout: float = 0.2
    """The share of the features that training drops."""


class MyModel(ImageExperiment):
    Settings = MySettings
    defaults = {"trainer": {"max_epochs": 2}}
    best_metric, best_mode = "accuracy", "max"

    def build_graph(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        x = tf.cast(images, tf.float32) / 255 - 0.5
        for number in range(2):
            x = Conv2D(
                f"conv{number}", x, self.settings.num_hiddens << number, 3, activation=tf.nn.relu
            )
            x = MaxPooling(f"pool{number}", x, 2)
        if self.training:
            x = tf.nn.dropout(x, self.settings.dropout)
        logits = FullyConnected("linear", x, self.settings.num_labels)

        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        right = tf.equal(tf.argmax(logits, 1, tf.int32), labels)
        current_tower().report(logits=logits, loss=loss, accuracy=tf.cast(right, tf.float32))
        return tf.reduce_mean(loss)

    def metrics(self) -> list[Mean]:
        return [Mean("accuracy", "loss")]
