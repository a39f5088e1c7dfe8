"""A model's ordinary random ops depend on the seed, and on the step or the example, alone."""

import keras
import pytest
import tensorflow as tf

import launcher
from launcher import current_tower
from tests.support import stats
from tests.toys import Known


def draws():
    """Return scalars by name, each with its expected value."""

    def uniform(_=None):
        return tf.random.uniform([50])

    def cond():
        return tf.cond(current_tower().step >= 0, uniform, lambda: tf.zeros([50]))

    def loop(function):
        return tf.map_fn(lambda _: function(), tf.zeros([4]))

    def alike(a, b):
        return tf.reduce_mean(tf.cast(a == b, tf.float32))

    turns = loop(lambda: loop(cond))
    crop = tf.image.sample_distorted_bounding_box(
        [99, 99, 1], [[[0.0, 0, 1, 1]]], area_range=[0.2, 0.3]
    )
    return {
        "cond": (tf.reduce_mean(cond()), 0.5),
        "loop": (tf.reduce_mean(turns), 0.5),
        "two_conds": (alike(cond(), cond()), 0),
        "outer_turns": (alike(turns[0], turns[1]), 0),
        "inner_turns": (alike(turns[:, 0], turns[:, 1]), 0),
        "shuffle": (tf.reduce_mean(tf.random.shuffle(tf.range(200.0) / 200)[:100]), 0.5),
        "gamma": (tf.reduce_mean(tf.random.gamma([999], [1.0, 3.0])), 2),
        "poisson": (tf.reduce_mean(tf.random.poisson([999], [1.0, 3.0])), 2),
        "choice": (
            tf.reduce_mean(tf.cast(tf.random.categorical([[0.0, 0]], 999), tf.float32)),
            0.5,
        ),
        "crop": (tf.cast(crop[1][0] * crop[1][1], tf.float32) / 99**2, 0.25),
    }


def test_random_ops_of_any_kind_in_conds_and_loops_resume_exactly(resumes_exactly):
    expected = {}

    class Mine(Known):
        def build_graph(self, x, y):
            if self.training:
                for name, (value, mean) in draws().items():
                    current_tower().track(**{name: value})
                    expected[name] = mean
                x = tf.cond(x[0, 0] > 0, lambda: tf.nn.dropout(x, 0.5), lambda: x)
            return super().build_graph(x, y)

    resumes_exactly(Mine, 2, set=["trainer.cpu_towers=2"])
    for name, mean in expected.items():
        first, second = stats("run", name)
        assert [first, second] == pytest.approx([mean, mean], abs=0.06), name
        assert first != second or not mean, name


def test_a_random_op_in_a_tf_function_is_refused_unless_determinism_is_given_up():
    drop = tf.function(lambda x: tf.nn.dropout(x, 0.5))

    class Mine(Known):
        def build_graph(self, x, y):
            return super().build_graph(drop(x) if self.training else x, y)

    with pytest.raises(launcher.InputError, match="(?s)trainer.deterministic=false.*dropout"):
        launcher.run(Mine)
    assert len(launcher.run(Mine, set=["trainer.deterministic=false"])) == 2


class Sampling(keras.layers.Layer):
    def call(self, x):
        return keras.random.normal([keras.ops.shape(x)[0], 500])


@pytest.mark.cases(slow=["TensorFlow"])
@pytest.mark.parametrize(
    "noise",
    [lambda x: tf.random.normal([tf.shape(x)[0], 500]), lambda x: launcher.KerasModel(Sampling)(x)],
    ids=["TensorFlow", "Keras"],
)
def test_noise_in_evaluation_scores_alike_at_any_batch_size(noise):
    class Mine(Known):
        def build_graph(self, x, y):
            current_tower().report(power=tf.square(noise(x)))
            return super().build_graph(x, y)

        def metrics(self):
            return [launcher.Mean("loss", "power")]

    power = launcher.run(Mine, dir="run")[-1]["validation_power"]
    assert power == pytest.approx(1, abs=0.06)
    for size in (1, 5):
        keys = [f"trainer.eval_batch_size={size}"]
        scores = launcher.evaluate("run", set=keys)
        assert scores["power"] == pytest.approx(power, rel=1e-12)
