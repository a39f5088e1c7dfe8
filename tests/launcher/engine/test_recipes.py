import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from launcher.assembly.request import Request
from launcher.callbacks.savers import automatic_interval
from launcher.compat import onednn
from launcher.config.trainer import Schedule
from tests.harness.bare import bare_step
from tests.support import ROOT, assert_close, saved_step, sets, stats, stream_order, toy, variables
from tests.toys import X, Y

START = {
    "linear/W": np.array([[0.3, -0.2], [0.1, 0.4], [-0.5, 0.2]]),
    "linear/b": np.array([0.1, -0.1]),
    "offset": np.zeros(2),
}


@pytest.fixture
def from_start(cli):
    np.savez("start.npz", **START)
    return lambda *assignments, **options: cli(
        *toy("Linear", *assignments, **options), "--load", "start.npz"
    )


def batches(count, size=8, position=0):
    return stream_order(len(X), position + count * size)[position:].reshape(count, size)


def gradients(weights, rows):
    error = (X[rows] @ weights["linear/W"] + weights["linear/b"] - Y[rows]) / len(rows)
    return {"linear/W": X[rows].T @ error, "linear/b": error.sum(0)}


def by_numpy(optimizer, rate=lambda step: 0.05, decay=0.0, clip=lambda found: found, factors=None):
    """The weights after each of 8 steps, by the papers' formulas."""
    weights = {name: START[name].copy() for name in ("linear/W", "linear/b")}
    first, second, history = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0), []
    for step, rows in enumerate(batches(8), 1):
        for name, g in clip(gradients(weights, rows)).items():
            w, lr = weights[name], rate(step - 1) * (factors or {}).get(name, 1)
            shrink = decay * w * (name == "linear/W")
            g = g + shrink * (optimizer != "adamw")
            second[name] = 0.999 * second[name] + 0.001 * g**2
            if optimizer.startswith("adam"):
                first[name] = 0.9 * first[name] + 0.1 * g
                move = (
                    first[name]
                    / (1 - 0.9**step)
                    / (np.sqrt(second[name] / (1 - 0.999**step)) + 1e-3)
                )
            else:
                g = g / (np.sqrt(second[name]) + 1e-3) if optimizer == "rmsprop" else g
                first[name] = 0.9 * first[name] + g
                move = g + 0.9 * first[name] if optimizer == "nesterov" else first[name]
            weights[name] = w - lr * (move + shrink * (optimizer == "adamw"))
        history.append(dict(weights))
    return history


def linear(run="run", prefix=""):
    return {name: variables(run)[prefix + name] for name in ("linear/W", "linear/b")}


@pytest.mark.cases(
    slow=[
        "momentum-1",
        "momentum-2",
        "nesterov-1",
        "nesterov-2",
        "adam-1",
        "adam-2",
        "adamw-1",
        "adamw-2",
        "rmsprop-2",
    ]
)
@pytest.mark.parametrize("towers", [1, 2])
@pytest.mark.parametrize("optimizer", ["momentum", "nesterov", "adam", "adamw", "rmsprop"])
def test_optimisers_match_numpy_under_a_schedule_with_weight_decay(optimizer, towers, from_start):
    from_start(
        *(
            f"trainer.optimizer={optimizer}",
            f"trainer.cpu_towers={towers}",
            "trainer.epsilon=1e-3",
            "model.learning_rate=0.005",
        ),
        *("trainer.weight_decay=0.1", "trainer.schedule.type=cosine", "trainer.base_batch_size=4"),
    )
    expected = by_numpy(
        optimizer, lambda step: 0.01 * (1 + math.cos(math.pi * step / 8)) / 2, decay=0.1
    )
    assert_close(linear(), expected[-1])


@pytest.mark.cases(slow=["clip_norm"])
@pytest.mark.parametrize("key", ["clip_value", "clip_norm"])
def test_clipping_comes_after_the_reduction_and_multipliers_apply_by_pattern(key, from_start):
    def clip(found):
        norm = np.sqrt(sum((g**2).sum() for g in found.values()))
        return {
            name: g.clip(-0.2, 0.2) if key == "clip_value" else g * min(1, 0.2 / norm)
            for name, g in found.items()
        }

    from_start(
        f"trainer.{key}=0.2",
        "trainer.optimizer=momentum",
        "trainer.cpu_towers=2",
        "trainer.learning_rate_multipliers={/b$: 3}",
    )
    assert_close(linear(), by_numpy("momentum", clip=clip, factors={"linear/b": 3})[-1])


def test_each_pattern_and_each_phase_has_its_weight_decay_and_each_phase_its_optimiser(from_start):
    from_start(
        "trainer.steps_per_epoch=1",
        "trainer.momentum=0",
        "trainer.weight_decay=0.1",
        "trainer.weight_decay_by_pattern={/b$: 2, ^linear/b: 5}",
        "trainer.phases=[{epochs: 1, optimizer: momentum}, {epochs: 1, optimizer: adamw, "
        "weight_decay: 3}]",
    )
    weights, (first, second) = {name: START[name] for name in linear()}, batches(2)
    found, decays = gradients(weights, first), {"linear/W": 0.1, "linear/b": 2}
    weights = {name: w - 0.05 * (found[name] + decays[name] * w) for name, w in weights.items()}
    # Adam's first step is the gradient's sign.
    found, decays = gradients(weights, second), {"linear/W": 3, "linear/b": 2}
    moved = {
        name: w - 0.05 * (np.sign(found[name]) + decays[name] * w) for name, w in weights.items()
    }
    assert_close(linear(), moved)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"type": "piecewise", "points": [[1, 5], [3, 7]]}, {0: 2, 9: 2, 10: 5, 30: 7}),
        ({"type": "linear", "unit": "step", "points": [[4, 6], [8, 0]]}, {2: 4, 6: 3, 30: 0}),
        ({"type": "step", "milestones": [1, 3]}, {9: 2, 10: 0.2, 30: 0.02}),
        ({"type": "step", "every": 2, "factor": 0.5}, {19: 2, 20: 1, 39: 1}),
        ({"type": "exponential", "every": 2, "factor": 0.25}, {10: 1, 20: 0.5}),
        ({"type": "cosine", "final": 1, "warmup": 2}, {0: 0, 10: 1, 20: 2, 30: 1.5, 40: 1}),
        ({"type": "polynomial", "power": 2}, {20: 0.5, 40: 0}),
        ({"warmup": 1, "warmup_from": 0.5}, {0: 1, 5: 1.5, 10: 2}),
        ({"warmup": 1, "warmup_type": "constant", "warmup_from": 0.1}, {9: 0.2, 10: 2}),
    ],
)
def test_schedules_match_their_closed_forms(keys, expected):
    schedule = Schedule(**keys)
    assert {step: schedule.value(step, 2.0, 10, 40) for step in expected} == pytest.approx(expected)


def test_a_declared_hyperparameter_follows_its_schedule(from_start):
    from_start(
        "trainer.schedules.pull={type: piecewise, unit: step, points: [[6, 2]]}",
        "trainer.optimizer=momentum",
        "trainer.momentum=0",
    )
    assert stats("run", "pull") == [0, 2]
    np.testing.assert_allclose(variables("run")["offset"], -0.05 * 2 * 2, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("towers", [1, 2])
def test_four_rounds_of_eight_equal_one_batch_of_32(towers, cli):
    cli(*toy("Linear", "trainer.batch_size=32", dir="whole"))
    cli(
        *toy(
            "Linear",
            "trainer.batch_size=32",
            "trainer.accumulation_steps=4",
            f"trainer.cpu_towers={towers}",
        )
    )
    assert_close(variables("run"), variables("whole"))
    assert stats("run", "order") == pytest.approx(stats("whole", "order"), abs=1e-5)


@pytest.mark.slow
def test_the_moving_average_is_what_gets_evaluated(from_start, cli):
    from_start("trainer.optimizer=momentum", "trainer.moving_average_decay=0.3")
    average = {name: START[name] for name in ("linear/W", "linear/b")}
    for step, weights in enumerate(by_numpy("momentum")):
        decay = min(0.3, (1 + step) / (10 + step))
        average = {name: decay * average[name] + (1 - decay) * weights[name] for name in average}
    assert_close(linear(prefix="average/"), average)
    loss = np.mean((X[:13] @ average["linear/W"] + average["linear/b"] - Y[:13]) ** 2)
    assert json.loads(cli("eval", "run/model-8", "--json").out)["loss"] == pytest.approx(
        loss, rel=1e-5
    )
    assert stats("run", "validation_loss")[-1] == pytest.approx(loss, rel=1e-5)


@pytest.mark.cases(slow=["2"])
@pytest.mark.parametrize("towers", [1, 2])
def test_precise_batch_norm_equals_numpys_moments_over_the_same_batches(towers, cli):
    cli(*toy("Normalised", "trainer.precise_batch_norm_steps=3", f"trainer.cpu_towers={towers}"))
    rows, found = batches(3, position=64).ravel(), variables("run")
    np.testing.assert_allclose(found["bn/mean/EMA"], X[rows].mean(0), atol=1e-6)
    np.testing.assert_allclose(found["bn/variance/EMA"], X[rows].var(0), atol=1e-6)


@pytest.mark.slow
def test_all_towers_update_batch_norms_statistics(cli):
    cli(
        *toy(
            "Normalised",
            "trainer.cpu_towers=2",
            "trainer.steps_per_epoch=1",
            "trainer.max_epochs=1",
        )
    )
    np.testing.assert_allclose(
        variables("run")["bn/mean/EMA"], 0.1 * X[batches(1)[0]].mean(0), atol=1e-7
    )


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("trainer.cpu_towers=2", "trainer.sync_batch_norm=true")])
def test_recomputation_gives_the_same_weights_and_updates_batch_norm_once(more, cli):
    cli(*toy("Normalised", "trainer.optimizer=momentum", *more, dir="kept"))
    cli(*toy("Normalised", "trainer.optimizer=momentum", "trainer.recompute=true", *more))
    assert_close(variables("run"), variables("kept"), 1e-6)


def test_auto_precision_is_chosen_at_the_first_start_and_holds(cli, monkeypatch):
    def train(folder, precision, epochs, on_bfloat16):
        monkeypatch.setattr(onednn, "has_bfloat16", lambda: on_bfloat16)
        keys = (f"trainer.precision={precision}", f"trainer.max_epochs={epochs}")
        return cli(*toy("Linear", *keys, dir=folder)).err

    def are_equal(one, other):
        return np.array_equal(variables(one)["linear/W"], variables(other)["linear/W"])

    for precision, is_first_on_bfloat16 in (("bfloat16", True), ("float32", False)):
        train(precision, precision, 2, False)
        train(f"auto-{precision}", "auto", 1, is_first_on_bfloat16)
        said = train(f"auto-{precision}", "auto", 2, True)
        assert ("in bfloat16" in said) == is_first_on_bfloat16
        assert are_equal(f"auto-{precision}", precision)
    assert not are_equal("bfloat16", "float32")

    said = train("auto-bfloat16", "auto", 3, False)
    assert "goes on in float32" in said
    assert "per epoch, in bfloat16" not in said
    assert "per epoch, in bfloat16" in train("auto-bfloat16", "auto", 4, True)
    monkeypatch.setattr(onednn, "has_bfloat16", lambda: False)
    explicit = toy(
        "Linear", "trainer.precision=float16", "trainer.max_epochs=5", dir="auto-bfloat16"
    )
    assert "goes on in float32" not in cli(*explicit, "--allow-changes").err


def test_an_option_that_the_model_gives_no_hold_is_warned_of(cli):
    options = ("trainer.recompute=true", "trainer.precision=bfloat16")
    assert (
        "no effect"
        not in cli("run", "vqvae", *sets(*options, "trainer.batch_size=2"), "--dry-run").err
    )
    said = cli("run", f"{ROOT}/examples/my_model.py:MyModel", *sets(*options), "--dry-run").err
    assert re.findall(r"trainer\.(\w+) has no effect", said) == ["recompute", "precision"]


def test_only_a_max_epochs_past_the_phases_is_said_to_stretch_the_schedule(cli):
    recipe = ("trainer.phases=[{epochs: 1}, {epochs: 2}]", "trainer.schedule.type=cosine")
    said = [
        cli(*toy("Linear", *recipe, f"trainer.max_epochs={epochs}")).err for epochs in (2, 3, 4)
    ]
    assert ["the new length" in output for output in said] == [False, False, True]


@pytest.mark.slow
def test_a_block_is_recomputed_only_when_the_backward_pass_has_reached_it():
    request = Request(set=["model.depth=20", "trainer.batch_size=2", "trainer.recompute=true"])
    trace = tf.compat.v1.RunMetadata()
    with bare_step("resnet", request) as (step, _):
        step(options=tf.compat.v1.RunOptions(trace_level="SOFTWARE_TRACE"), run_metadata=trace)
    nodes = sorted(trace.step_stats.dev_stats[0].node_stats, key=lambda node: node.all_start_nanos)
    found = (re.search(r"group(\d)/.*block(\d)/conv1/bn/Conv2D$", node.node_name) for node in nodes)
    blocks = list(itertools.product("012", repeat=2))
    assert [match.groups() for match in found if match] == blocks + blocks[::-1]


@pytest.mark.cases(slow=["replicated"])
@pytest.mark.parametrize("trainer", ["replicated", "parameter-server"])
def test_a_float16_overflow_skips_the_update_on_all_towers_and_halves_the_scale(
    trainer, from_start
):
    recipe = (
        "trainer.precision=float16",
        "model.gain=1000",
        "trainer.cpu_towers=2",
        f"trainer.type={trainer}",
    )
    from_start(*recipe, "trainer.max_epochs=1")
    assert (stats("run", "loss_scale"), stats("run", "updates")) == ([2**15 / 2**4], [0])
    assert_close(linear(), {name: START[name] for name in linear()}, 1e-7)
    losses = [
        1000 * np.mean((X[rows] @ START["linear/W"] + START["linear/b"] - Y[rows]) ** 2)
        for rows in batches(4)
    ]
    # So no tower's copy has moved.
    assert stats("run", "loss")[0] == pytest.approx(np.mean(losses), rel=2e-3)
    from_start(*recipe, "trainer.max_epochs=6")
    assert 0 < variables("run")["optimizer/updates"] < 24


@pytest.mark.parametrize("option", ["precision=bfloat16", "precision=float16", "xla=true"])
def test_other_ways_to_compute_stay_near_float32_and_keep_float32_weights(option, from_start):
    from_start(
        "trainer.optimizer=momentum",
        f"trainer.{option}",
        *["trainer.loss_scale=128"] * option.endswith("=float16"),
    )
    assert_close(linear(), by_numpy("momentum")[-1], 1e-5 if "xla" in option else 2e-2)
    assert linear()["linear/W"].dtype == np.float32


@pytest.mark.slow
def test_frozen_variables_and_statistics_stay_bit_identical_under_weight_decay(cli):
    cli(*toy("Normalised", dir="source"))
    cli(
        *toy("Normalised", "trainer.freeze=^block/", "trainer.weight_decay=0.5"),
        "--load",
        "source/model-8",
    )
    before, after = variables("source"), variables("run")
    unchanged = {
        name for name in after if name in before and np.array_equal(before[name], after[name])
    }
    assert {name for name in before if name.startswith("block/")} <= unchanged
    assert not {"linear/W", "bn/mean/EMA"} & unchanged


def test_load_is_strict_unless_relaxed_and_starts_with_a_fresh_optimiser(cli):
    cli(*toy("Linear", dir="source"))
    assert "bn/gamma is missing" in cli(*toy("Normalised"), "--load", "source", status=2).err
    assert not Path("run").exists()
    assert (
        "skipped"
        in cli(
            *toy("Normalised", "trainer.strict_load=false", "trainer.max_epochs=1"),
            "--load",
            "source",
        ).err
    )
    assert variables("run")["optimizer/updates"] == variables("run")["global_step"] == 4


@pytest.mark.slow
def test_phases_have_their_own_batch_rate_and_frozen_variables(from_start):
    phases = "[{epochs: 1, freeze: /W$}, {epochs: 2, batch_size: 32, learning_rate: 0.01}]"
    from_start(f"trainer.phases={phases}", "trainer.steps_per_epoch=null", "trainer.max_to_keep=9")
    assert (stats("run", "global_step"), stats("run", "learning_rate")) == (
        [8, 10, 12],
        [0.05, 0.01, 0.01],
    )
    assert np.array_equal(
        variables("run/model-8")["linear/W"], START["linear/W"].astype(np.float32)
    )
    assert not np.allclose(variables("run")["linear/W"], START["linear/W"])


@pytest.mark.slow
def test_distillation_adds_the_teachers_divergence_and_outlives_the_teacher(from_start, cli):
    def softened(weights):
        logits = (X[batches(1)[0]] @ weights["linear/W"] + weights["linear/b"]) / 4
        return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)

    cli(*toy("Linear", dir="teacher"))
    recipe = (
        "trainer.distillation={teacher: teacher, weight: 1}",
        "trainer.steps_per_epoch=1",
        "trainer.cpu_towers=2",
    )
    from_start(*recipe)
    taught, own = softened(variables("teacher/min-validation_loss")), softened(START)
    assert stats("run", "loss")[0] == pytest.approx(
        16 * (taught * np.log(taught / own)).sum(1).mean(), rel=1e-3
    )
    Path("teacher").rename("gone")
    assert "epoch 3/3" in from_start(*recipe, "trainer.max_epochs=3").err


def test_early_stopping_counts_evaluations_which_come_every_k_epochs(cli):
    recipe = (
        "model.scores=[9, 5, 0, 4, 0, 4, 0, 6, 0, 1]",
        "trainer.eval_every_epochs=2",
        "trainer.early_stopping.patience=2",
    )
    cli(*toy("Scripted", *recipe))
    assert stats("run", "validation_score") == [None, 5, None, 4, None, 4, None, 6]
    assert "stopped early" in cli(*toy("Scripted", *recipe)).err


@pytest.mark.parametrize(
    ("assignments", "named"),
    [
        (
            ["trainer.clip_value=1", "trainer.clip_norm=1"],
            ["trainer.clip_value", "trainer.clip_norm"],
        ),
        (["trainer.loss_scale=8"], ["trainer.loss_scale", "trainer.precision"]),
        (["trainer.accumulation_steps=3"], ["trainer.batch_size", "trainer.accumulation_steps"]),
        (["trainer.type=simple", "trainer.cpu_towers=2"], ["trainer.type", "trainer.cpu_towers"]),
        (["trainer.freeze=nothing"], ["trainer.freeze", "nothing"]),
        (
            ["trainer.phases=[{epochs: 1}, {epochs: 1, freeze: nothing}]"],
            ["trainer.phases.1.freeze"],
        ),
        (["trainer.freeze=."], ["trainer.freeze"]),
        (["trainer.freeze=("], ["trainer.freeze", "regular expression"]),
        (["trainer.schedules.pul.type=cosine"], ["trainer.schedules.pul", "Did you mean pull"]),
        (["trainer.schedule.milestones=[3]"], ["trainer.schedule", "milestones", "type"]),
        (["trainer.precise_batch_norm_steps=2"], ["trainer.precise_batch_norm_steps"]),
    ],
)
def test_an_impossible_recipe_is_refused_by_its_keys(assignments, named, cli):
    message = cli(*toy("Linear", *assignments), status=2).err
    assert all(word in message for word in named), message
    assert not Path("run").exists()


def test_slow_input_is_measured_and_its_cure_named(cli, monkeypatch):
    monkeypatch.setenv("TOY_ACT", "slow")
    result = cli(
        *toy(
            "Linear", "trainer.num_parallel=0", "trainer.steps_per_epoch=8", "trainer.max_epochs=1"
        )
    )
    assert "trainer.num_parallel" in result.err
    assert stats("run")[0]["input_wait_share"] * stats("run")[0]["train_seconds"] >= 64 * 0.04


def test_the_profiler_traces_the_chosen_steps(cli):
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    cli(*toy("Linear"), *sets("trainer.profile_steps=[2, 3]"))
    (trace,) = Path("run/plugins/profile").glob("*/*.xplane.pb")
    planes = XSpace.FromString(trace.read_bytes()).planes
    names = [
        plane.event_metadata[event.metadata_id].name
        for plane in planes
        for line in plane.lines
        for event in line.events
    ]
    assert names.count("SessionRun") == 2


def test_every_nth_epochs_checkpoint_stays_even_if_a_later_start_lacks_the_key(cli):
    keys = ("trainer.max_to_keep=1", "trainer.checkpoint_every_steps=3")
    cli(*toy("Linear", *keys, "trainer.max_epochs=5", "trainer.keep_every_epochs=2"))
    cli(*toy("Linear", *keys, "trainer.max_epochs=7"))
    kept = {path.stem for path in Path("run").glob("model-*.index")}
    assert kept == {"model-8", "model-16", "model-28"}
    assert variables("run/model-8")["global_step"] == 8


@pytest.mark.parametrize(
    ("cost", "duration", "seconds"), [(0.01, 0.02, 15), (0.4, 1, 40), (0.1, 20, 80), (9, 9, 600)]
)
def test_saves_are_spaced_by_what_they_cost(cost, duration, seconds):
    assert automatic_interval(cost, duration) == pytest.approx(seconds)


@pytest.mark.slow
def test_by_default_the_clock_saves_in_the_middle_of_an_epoch(spawn):
    process = spawn(*toy("Linear", "trainer.steps_per_epoch=100000000"))
    process.wait_until(lambda: saved_step("run"))
    assert 0 < saved_step("run") < 100000000
    assert re.search(r"images/s, about .+ is left", process.output)


@pytest.mark.parametrize(
    ("batch_size", "is_same"), [(8, True), pytest.param(64, False, marks=pytest.mark.slow)]
)
def test_by_default_small_shares_of_a_batch_are_normalised_together(batch_size, is_same, cli):
    keys = (
        f"trainer.batch_size={batch_size}",
        "trainer.optimizer=momentum",
        "trainer.max_epochs=1",
    )
    for towers in "12":
        cli(*toy("Normalised", *keys, f"trainer.cpu_towers={towers}", dir=towers))
    assert np.allclose(linear("1")["linear/W"], linear("2")["linear/W"], atol=1e-5) == is_same
