"""An ImageExperiment takes the classifier's augmentation, and a transform of the user's."""

import numpy as np
import pytest

import launcher
from launcher.assembly import loading
from launcher.dataflows.datasets.splits import Purpose
from launcher.models.base.context import Context
from tests.planted import Planted


class Marked(Planted):
    def augment_example(self, image, rng):
        image[0] = rng.integers(256)
        return image


def first_image(experiment, training=True, **dataset):
    config = loading.configure(experiment, [{"dataset": dataset}])
    model = loading.build_model(experiment, config, Context(), Purpose.TRAIN)
    return model.dataflow(training).load(0, np.random.default_rng(3))[0]


def test_the_keys_augment_training_alone_and_only_if_they_are_set():
    plain, keys = first_image(Planted), {"augmentation": "shift", "max_shift": 0}
    assert not np.array_equal(first_image(Planted, random_erasing=1), plain)
    np.testing.assert_array_equal(first_image(Planted, **keys, flip=False), plain)
    np.testing.assert_array_equal(first_image(Planted, **keys), plain[:, ::-1])
    np.testing.assert_array_equal(first_image(Planted, False, **keys), first_image(Planted, False))
    with pytest.raises(launcher.InputError, match="need dataset.augmentation"):
        first_image(Planted, colour_jitter=0.2)


def test_the_hook_changes_a_copy_of_each_training_image():
    plain, marked = first_image(Planted), first_image(Marked)
    assert len(np.unique(marked[0])) == 1 < len(np.unique(plain[0]))
    np.testing.assert_array_equal(marked[1:], plain[1:])
    np.testing.assert_array_equal(first_image(Marked, False), first_image(Planted, False))


def test_a_hook_that_returns_floats_is_refused():
    scaled = type("Scaled", (Planted,), {"augment_example": lambda _, image, rng: image / 255})
    with pytest.raises(launcher.InputError, match="augment_example returned float64"):
        first_image(scaled)


def test_a_run_with_the_hook_resumes_exactly(resumes_exactly):
    resumes_exactly(Marked, 3, set=["dataset.augmentation=resized-crop", "trainer.max_epochs=2"])


def test_a_crop_that_changes_evaluation_starts_the_best_score_anew(capfd):
    launcher.run(Planted, dir="run")
    keys = ["dataset.augmentation=resized-crop", "trainer.max_epochs=2"]
    launcher.run(Planted, dir="run", set=keys, allow_changes=True)
    assert "the best score starts anew" in capfd.readouterr().err
