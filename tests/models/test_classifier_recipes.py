"""What each recipe of the classifier does. test_every_experiment.py resumes and exports them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy.special import expit, softmax
from sklearn import linear_model, metrics

import launcher
from launcher.callbacks.metrics.labels import MultiLabelScores
from launcher.callbacks.pictures import confusion_picture
from launcher.dataflows.augmentation import OPERATIONS, Policy, erased
from launcher.dataflows.datasets.splits import ArraySource, Subset
from launcher.dataflows.examples import evenly_by_class
from launcher.models.base.tower import Tower
from launcher.models.layers.losses import MultiLabel, Regression, SingleLabel, class_weights
from launcher.models.layers.regularization import cut_mix, drop_path, mix
from tests.support import picture, save_image, sets, stats, variables


def in_training(build, size):
    with tf.Graph().as_default(), Tower(training=True, size=size).active():
        return tf.compat.v1.Session().run(build())


def test_cutmix_pastes_one_box_and_blends_the_targets_by_its_area():
    images = np.tile(np.float32([0, 1]), 200)[:, None, None, None] * np.ones((9, 14, 1), np.float32)
    targets = np.tile(np.eye(2, dtype=np.float32), (200, 1))
    mixed, blended = in_training(
        lambda: cut_mix(tf.constant(images), tf.constant(targets), 1.0), 400
    )
    np.testing.assert_allclose(blended[:, 1], mixed.mean((1, 2, 3)), atol=1e-6)
    pasted = (mixed != images)[..., 0]
    np.testing.assert_array_equal(pasted, pasted.any(2)[:, :, None] & pasted.any(1)[:, None])
    assert set(np.unique(mixed)) == {0, 1}
    assert 0.25 < pasted.mean() < 0.4  # half, less what lies outside the image


def test_stochastic_depth_drops_whole_examples_and_keeps_the_mean():
    first, second = in_training(lambda: [drop_path(x, tf.ones([2000, 3]), 0.2) for x in "ab"], 2000)
    assert {tuple(row) for row in first} == {(0, 0, 0), (1.25, 1.25, 1.25)}
    assert first.mean() == pytest.approx(1, abs=0.03)
    assert (first != second).any()


def test_balanced_sampling_takes_each_class_and_each_example_in_turn_from_any_position():
    labels = np.repeat([4, 0, 2], [30, 5, 1])
    stream = evenly_by_class(labels, seed=3)(0, 180)
    assert (np.sort(labels[stream].reshape(-1, 3)) == [0, 2, 4]).all()
    assert np.bincount(stream).tolist() == [2] * 30 + [12] * 5 + [60]
    assert evenly_by_class(labels, seed=3)(77, 50).tolist() == stream[77:127].tolist()
    assert evenly_by_class(labels, seed=4)(0, 180).tolist() != stream.tolist()


@pytest.mark.parametrize(("kind", "ratio"), [("auto", 3), ("balanced", 9)])
def test_computed_class_weights_average_one_and_an_absent_class_has_the_rarests(kind, ratio):
    common, rare, absent = class_weights(kind, lambda: np.array([90, 10, 0]))
    assert (rare / common, 0.9 * common + 0.1 * rare) == pytest.approx((ratio, 1), rel=1e-3)
    assert absent == rare


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("name", ["trivial-augment", "rand-augment"])
def test_a_policy_depends_on_its_generator_alone_and_keeps_the_shape(name, channels):
    image = picture(0, (12, 10), channels).reshape(12, 10, channels) // 2
    split, before = Subset.whole(ArraySource(image[None]), None), image.copy()
    policy = Policy(lambda split, index, _: (split.image(index), None), name, 2, 9, 0.2)
    first, again = (
        np.stack([policy(split, 0, np.random.default_rng(seed))[0] for seed in range(100)])
        for _ in range(2)
    )
    assert (first.shape[1:], first.dtype) == (image.shape, np.uint8)
    assert len({found.tobytes() for found in first}) > 50
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(split.image(0), before)


def test_each_operation_changes_an_image_and_none_with_an_amount_does_at_zero():
    image = Image.fromarray(picture(0, (40, 30)) // 2)
    for name, operation in OPERATIONS.items():
        assert (operation.apply(image, operation.rand).tobytes() != image.tobytes()) == (
            name != "identity"
        )
        assert not operation.rand or operation.apply(image, 0.0).tobytes() == image.tobytes()


def test_random_erasing_covers_a_fiftieth_to_a_third_of_the_image():
    blank = np.zeros((60, 80, 3), np.uint8)
    shares = [erased(blank, np.random.default_rng(seed)).any(2).mean() for seed in range(200)]
    assert 0.017 < min(shares) < 0.04
    assert 0.3 < max(shares) < 0.35


def one_step(folder, *assignments):
    """Give the variables after a step of plain SGD."""
    trainer = {"optimizer": "momentum", "weight_decay": 0, "max_epochs": 1, "steps_per_epoch": 1}
    model = {"depth": 8, "image_shape": [8, 8], "zero_init_residual": False, "learning_rate": 1}
    config = {"dataset": {"train_val_split": 0}, "model": model, "trainer": trainer}
    launcher.run("resnet", config=config, data="data", set=assignments, dir=folder)
    return variables(folder)


@pytest.mark.slow
def test_rates_fall_from_the_head_down_and_class_weights_scale_the_loss():
    for number in range(8):
        save_image(f"data/{'ab'[number % 2]}/{number}.png", picture(number))
    plain = one_step("plain")
    scaled = one_step(
        "scaled", "model.backbone_rate=0.1", "model.layer_decay=0.5", "model.class_weights=[3,3]"
    )
    factors = {
        "linear/b": 1,
        "group2/block0/conv1/bn/beta": 0.1 / 2,
        "group0/block0/conv2/bn/beta": 0.1 / 8,
        "conv0/bn/beta": 0.1 / 16,
    }
    for name, factor in factors.items():  # These all start at 0.
        wanted = 3 * factor * plain[name]
        assert abs(wanted).max() > 0
        np.testing.assert_allclose(scaled[name], wanted, atol=1e-3 * abs(wanted).max())
    assert stats("scaled", "loss")[0] == pytest.approx(3 * stats("plain", "loss")[0])


@pytest.mark.slow
def test_the_figures_of_each_class_are_scikit_learns_and_the_report_has_the_matrix(trained, cli):
    run = trained("classifier/int8")
    scores = json.loads(cli("eval", run, "--json", "--predictions", "rows.csv").out)
    with Path("rows.csv").open() as file:
        truth, top = np.array(
            [[int(row["label"]), int(row["top1"])] for row in csv.DictReader(file)]
        ).T
    names, labels = launcher.load(run).class_names, np.union1d(truth, top)
    figures = metrics.precision_recall_fscore_support(truth, top, zero_division=np.nan)
    wanted = {
        f"{figure}/{names[label]}": value
        for figure, values in zip(("precision", "recall", "f1"), figures)
        for label, value in zip(labels, values)
        if not np.isnan(value)
    }
    assert {name: value for name, value in scores.items() if "/" in name} == pytest.approx(wanted)
    assert scores["f1"] == pytest.approx(metrics.f1_score(truth, top, average="macro"))
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, top))
    cli("report", run, "--out", "report.html")
    best = json.loads((run / "status.json").read_text())["best"]["epoch_num"]
    assert f"confusion, epoch {best}" in Path("report.html").read_text()


def test_several_labels_have_figures_for_each_class():
    rng, metric = np.random.default_rng(0), MultiLabelScores(["a", "b"])
    truth, logits = rng.integers(0, 2, (30, 2)), rng.normal(size=(30, 2))
    metric.measure(truth, logits)
    wanted = (
        metrics.average_precision_score(truth[:, 1], logits[:, 1]),
        metrics.f1_score(truth[:, 0], logits[:, 0] > 0),
    )
    assert (metric.scores()["ap/b"], metric.scores()["f1/a"]) == pytest.approx(wanted)


def test_class_names_stay_text_in_the_confusion_matrix():
    drawn = confusion_picture(np.array([[3, 1], [0, 0]]), [r"$\nosuchcommand$", "猫" * 200])
    assert (drawn.shape, drawn.dtype) == ((324, 324, 3), np.uint8)


@pytest.mark.parametrize(
    ("assignments", "words"),
    [
        (["model.class_weights=[1,2]"], "has 2 values, but there are 7 classes"),
        (["model.cutmix=1", "trainer.batch_size=3"], "model.cutmix mixes pairs"),
        (["dataset.rand_augment=[3,5]"], "needs dataset.policy"),
        (["model.pre_logits=false"], "is for MobileNetV3"),
        (["model.backbone=vit", "model.zero_init_residual=false"], "describes a resnet"),
        (["model.vit.depth=3"], "model.vit describes a vit"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused(assignments, words, cli):
    assert words in cli("run", "classifier", *sets(*assignments), status=2).err


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("mse", (0.25, 9, 1e6)),
        ("l1", (0.5, 3, 1000)),
        ("huber", (0.125, 4, 1998)),
        ("log-cosh", (0.1201145, 2.3093285, 999.30685)),
    ],
)
def test_regression_losses_have_their_worked_values(kind, expected):
    head, errors = Regression(["y"], [0], [1], kind, huber_delta=2), [[0.5], [-3.0], [1000.0]]
    losses = in_training(lambda: head.loss(tf.constant(errors), tf.zeros([3, 1]), None), 3)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


@pytest.mark.parametrize("probability", [0.0, 0.3])
def test_mixing_changes_images_and_their_targets_with_its_probability(probability):
    images = np.tile(np.float32([0, 1]), 500)[:, None, None, None] * np.ones((4, 4, 1), np.float32)
    targets = np.tile(np.eye(2, dtype=np.float32), (500, 1))
    mixed, blended = in_training(
        lambda: mix(tf.constant(images), tf.constant(targets), 1.0, 0, tf.constant(probability)),
        1000,
    )
    np.testing.assert_allclose(blended[:, 1], mixed.mean((1, 2, 3)), atol=1e-6)
    assert (blended != targets).any(1).mean() == pytest.approx(probability, rel=0.15)


@pytest.mark.slow
def test_mixing_is_off_for_the_runs_last_epochs_whatever_its_phases(cli):
    keys = ["model.depth=8", "model.image_shape=[8,8]", "model.mixup=1", "model.mix_off_epochs=3"]
    keys += ["trainer.phases=[{epochs: 3}, {epochs: 2}]", "trainer.steps_per_epoch=1"]
    cli("run", "classifier", "--dir=run", *sets(*keys, "dataset.limit_val=4"))
    assert stats("run", "mix_probability") == [1, 1, 0, 0, 0]


def test_the_convolutions_and_the_head_start_from_their_initialisers(cli):
    keys = ["model.initializer=[normal, 0.3]", "model.head_initializer=[uniform, 0.5]"]
    keys += ["model.depth=8", "model.image_shape=[8,8]", "model.learning_rate=1e-9"]
    keys += ["trainer.max_epochs=1", "trainer.steps_per_epoch=1", "dataset.limit_val=4"]
    cli("run", "resnet", "--dir=run", *sets(*keys, "model.num_labels=50"))
    kernel, head = (variables("run")[name] for name in ("group2/block0/conv2/W", "linear/W"))
    assert (kernel.std(), head.std()) == pytest.approx((0.3, 0.5 / 3**0.5), rel=0.03)
    assert np.abs(kernel).max() > 3 * 0.3
    assert np.abs(head).max() == pytest.approx(0.5, abs=0.005)


def test_a_fitted_layer_is_the_ridge_regression_that_leave_one_out_chooses():
    rng = np.random.default_rng(0)
    features = rng.normal(3, 2, (30, 50))
    targets = features[:, :20] @ rng.normal(size=(20, 2)) + rng.normal(size=(30, 2))
    penalties = np.geomspace(1e-4, 1e2, 25) * features.var(0).sum()
    expected = linear_model.RidgeCV(penalties).fit(features, targets)
    matrix, bias = Regression("ab", [0, 0], [1, 1]).fit(features, targets)
    np.testing.assert_allclose(matrix, expected.coef_.T, atol=1e-5)
    np.testing.assert_allclose(bias, expected.intercept_, atol=1e-4)


@pytest.mark.parametrize("kind", [SingleLabel, MultiLabel])
def test_a_fitted_head_is_confident_only_where_the_features_tell_the_class(kind):
    labels, noise = np.arange(60) % 3, np.random.default_rng(0).normal(size=(60, 20))
    rows = np.eye(3, dtype=np.uint8)[labels]
    confidence = []
    for features in (noise + 8 * np.eye(20)[labels], noise):
        matrix, bias = kind("abc").fit(features, labels if kind is SingleLabel else rows)
        logits = features @ matrix + bias
        confidence.append(
            (softmax(logits, 1) if kind is SingleLabel else expit(logits))[rows > 0].mean()
        )
    assert confidence[0] > 0.95
    assert confidence[1] == pytest.approx(1 / 3, abs=0.1)
