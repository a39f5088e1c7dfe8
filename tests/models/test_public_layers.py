"""`launcher.layers` in a user's model, under the recipes that need them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorpack

import launcher
from launcher import layers
from tests.support import assert_close, variables
from tests.toys import Linear, X

MOMENTUM = ["trainer.optimizer=momentum", "trainer.max_epochs=1"]


class Blocks(Linear):
    """Its block draws noise, reads tensors and variables from outside, and has foreign layers."""

    def network(self, x):
        gate, x = layers.dense("gate", x, 3), layers.dense("stem", x, 3)
        shared = tf.compat.v1.get_variable("shared", initializer=np.ones(3, np.float32))
        inner = launcher.KerasModel(
            lambda: keras.Sequential([keras.layers.Dense(3), keras.layers.Dropout(0.3)])
        )

        def block(y):
            y = tensorpack.BatchNorm("stock", layers.batch_norm("ours", inner(y))) * shared
            return x + tf.nn.dropout(tf.tanh(y), 0.5 * self.training) * gate

        return super().network(layers.recomputed("block", block, x))


@pytest.mark.cases(slow=["2"])
@pytest.mark.parametrize("towers", [1, 2])
def test_recomputing_a_users_block_changes_no_result(towers, capfd):
    for recompute in ("false", "true"):
        keys = [*MOMENTUM, f"trainer.recompute={recompute}", f"trainer.cpu_towers={towers}"]
        launcher.run(Blocks, dir=recompute, set=keys)
    assert_close(variables("true"), variables("false"), 1e-5)
    assert "warning" not in capfd.readouterr().err


class Normalised(Linear):
    def network(self, x):
        image = layers.batch_norm("norm", x)[:, None, None]
        maps = layers.resnet("resnet", image, 20) + layers.unet_encoder("unet", image, 2, 1)
        assert [found.shape[-1] for found in maps] == [16, 32, 64, 2]
        return layers.conv("out", layers.conv_bn("mix", maps[-1], 2), 2)[:, 0, 0]


def test_an_own_model_gets_synchronised_and_precise_batch_norm():
    keys = [*MOMENTUM, "trainer.sync_batch_norm=true", "trainer.precise_batch_norm_steps=8"]
    keys.append("trainer.steps_per_epoch=8")  # so that the next 8 batches are one whole pass
    for towers in (1, 2):
        launcher.run(Normalised, dir=f"{towers}", set=[*keys, f"trainer.cpu_towers={towers}"])
        found = variables(f"{towers}")
        np.testing.assert_allclose(found["norm/bn/mean/EMA"], X.mean(0), atol=1e-6)
        np.testing.assert_allclose(found["norm/bn/variance/EMA"], X.var(0), atol=1e-5)
    np.testing.assert_allclose(variables("2")["out/W"], variables("1")["out/W"], atol=1e-4)


def test_sync_batch_norm_without_our_layer_is_named(capfd):
    launcher.run(Linear, set=["trainer.sync_batch_norm=true", "trainer.cpu_towers=2"])
    assert "trainer.sync_batch_norm has no effect" in capfd.readouterr().err
