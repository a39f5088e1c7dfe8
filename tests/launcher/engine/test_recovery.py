"""A run outlives a step that is not finite or runs out of memory, and a kill changes nothing."""

import functools
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import launcher
from tests.harness.compare_runs import differences
from tests.support import (
    assert_close,
    curves,
    die_at_file_operation,
    kill_at,
    sets,
    stats,
    stream_order,
    toy,
    variables,
)
from tests.toys import TRAINERS, W0, Known, X, Y, known_gradient

MOMENTUM = ["trainer.optimizer=momentum", "trainer.momentum=0.5", "model.learning_rate=0.1"]
BAD_SEVENTH = ["model.bad_step=7", "trainer.max_epochs=3", "trainer.log_every_steps=1"]
GIB = 1 << 30


def by_hand(rates):
    """Give the weights and each step's loss, for a rate at each step. None skips the step."""
    w, velocity, losses = W0, 0, []
    for rate, rows in zip(rates, stream_order(64, 8 * len(rates)).reshape(-1, 8)):
        losses.append(np.nan if rate is None else np.mean((X[rows] @ w - Y[rows]) ** 2))
        if rate is not None:
            velocity = 0.5 * velocity + known_gradient(w, rows)
            w = w - rate * velocity
    return w, np.array(losses)


@pytest.mark.cases(
    slow=[
        "rollback-1-replicated",
        "rollback-1-parameter-server",
        "skip-0-simple",
        "skip-0-replicated",
        "skip-0-parameter-server",
    ]
)
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize(("policy", "rollbacks"), [("skip", 0), ("rollback", 1)])
def test_a_poisoned_batch_is_left_out(policy, rollbacks, trainer, cli):
    keys = [*MOMENTUM, *BAD_SEVENTH, *TRAINERS[trainer], f"trainer.on_non_finite={policy}"]
    cli(*toy("Poisoned", *keys))
    w, losses = by_hand([0.1] * 6 + [None] + [0.1] * 5)
    np.testing.assert_allclose(variables("run")["w"], w, rtol=1e-5)
    assert stats("run", "loss") == pytest.approx(np.nanmean(losses.reshape(3, 4), 1), rel=1e-5)
    assert stats("run", "skipped_steps") == [0, 1, 0]
    assert stats("run", "rollbacks") == [0, rollbacks, 0]
    steps, logged = zip(*curves("run")["step/loss"])
    assert steps == tuple(range(1, 13))
    np.testing.assert_allclose(logged, losses, rtol=1e-5)
    assert "at step 7. Its update is skipped" in Path("run/log.log").read_text()


@pytest.mark.slow
def test_a_bad_example_in_every_epoch_costs_no_rate_and_no_rollback_of_the_limit():
    bad = stream_order(64, 64)[-1]

    class Mine(Known):
        def build_graph(self, x, y):
            return super().build_graph(
                tf.where(tf.equal(x, X[bad]), np.nan, x) if self.training else x, y
            )

    keys = [
        *MOMENTUM,
        "trainer.steps_per_epoch=8",
        "trainer.max_epochs=4",
        "trainer.max_rollbacks=1",
    ]
    launcher.run(Mine, dir="run", set=[*keys, "trainer.on_non_finite=rollback"])
    rates = [None if bad in rows else 0.1 for rows in stream_order(64, 256).reshape(-1, 8)]
    assert None in rates[7::8]  # an epoch's last step has no next one to judge by
    np.testing.assert_allclose(variables("run")["w"], by_hand(rates)[0], rtol=1e-4)
    assert stats("run", "learning_rate") == pytest.approx([0.1] * 4)


def test_a_skipped_step_changes_no_variable(cli):
    keys = ["trainer.on_non_finite=skip", "trainer.checkpoint_every_steps=1", "model.bad_step=7"]
    cli(*toy("PoisonedNorms", *keys, "trainer.moving_average_decay=0.5"))
    before, after = variables("run/model-6"), variables("run/model-7")
    assert {"stock/mean/EMA", "average/linear/W"} <= set(before)
    assert [name for name in before if np.any(before[name] != after[name])] == ["global_step"]


@pytest.mark.slow
@pytest.mark.cases(extended=["skip"])
@pytest.mark.parametrize("policy", ["skip", "rollback"])
def test_kills_around_the_poisoned_batch_change_nothing(policy, cli, spawn, stop_after):
    keys = [*BAD_SEVENTH, f"trainer.on_non_finite={policy}"]
    cli(*toy("PoisonedNorms", *keys, dir="undisturbed"))
    command = toy("PoisonedNorms", *keys, "trainer.max_to_keep=1")
    every_step = [*command, *sets("trainer.checkpoint_every_steps=1")]
    stop_after(6)
    cli(*every_step, status=128 + signal.SIGTERM)
    if policy == "rollback":
        assert "goes back to step 4" in kill_at(5, spawn, *command)
    assert "Its update is skipped" in kill_at(7, spawn, *command)
    stop_after(7)  # under rollback, before the next step has shown that the batch was at fault
    cli(*command, status=128 + signal.SIGTERM)
    kill_at(8, spawn, *every_step)
    cli(*command)
    assert differences(Path("run"), Path("undisturbed")) == []
    np.testing.assert_equal(curves("run"), curves("undisturbed"))


@pytest.mark.slow
def test_a_kill_inside_the_commit_of_a_rollback_changes_nothing(cli, spawn, stop_after):
    keys = [*BAD_SEVENTH, "trainer.on_non_finite=rollback", "trainer.checkpoint_every_steps=5"]
    cli(*toy("Poisoned", *keys, dir="undisturbed"))
    stop_after(6)
    cli(*toy("Poisoned", *keys, dir="stopped"), status=128 + signal.SIGTERM)
    for number in range(10, 50, 8):
        shutil.copytree("stopped", run := f"run-{number}")
        dying = functools.partial(die_at_file_operation, number)
        assert spawn(*toy("Poisoned", *keys, dir=run), first=dying).wait() == -signal.SIGKILL
        cli(*toy("Poisoned", *keys, dir=run))
        assert differences(Path(run), Path("undisturbed")) == []
        np.testing.assert_equal(curves(run), curves("undisturbed"))


def test_rollbacks_lower_a_rate_that_diverges_until_their_limit(cli):
    keys = ["trainer.optimizer=momentum", "trainer.momentum=0", "trainer.steps_per_epoch=40"]
    keys += ["trainer.on_non_finite=rollback", "trainer.rollback_factor=0.01"]
    command = toy("Known", *keys, "model.learning_rate=1000")
    message = cli(*command, *sets("trainer.max_rollbacks=1"), status=1).err
    assert "Raise trainer.max_rollbacks" in message
    cli(*command)
    assert stats("run", "rollbacks") == [2, 0]
    assert stats("run", "learning_rate") == pytest.approx([0.1, 0.1])
    cli(*toy("Known", *keys, "model.learning_rate=0.1", dir="lower"))
    assert_close(variables("run"), variables("lower"))


@pytest.mark.slow
def test_a_run_that_failed_goes_on_under_another_policy(cli):
    command = toy("Poisoned", *MOMENTUM, *BAD_SEVENTH)
    assert "trainer.on_non_finite" in cli(*command, status=1).err
    cli(*command, *sets("trainer.on_non_finite=skip"), "--allow-changes")
    np.testing.assert_allclose(
        variables("run")["w"], by_hand([0.1] * 6 + [None] + [0.1] * 5)[0], rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("kept", [1, 3])
def test_a_rollback_goes_no_further_back_than_where_it_became_the_policy(kept, cli):
    keys = ["trainer.checkpoint_every_steps=1", f"trainer.max_to_keep={kept}"]
    command = toy("Poisoned", *MOMENTUM, *BAD_SEVENTH, *keys)
    cli(*command, status=1)
    messages = cli(*command, *sets("trainer.on_non_finite=rollback"), "--allow-changes").err
    assert "goes back to step 6" in messages
    np.testing.assert_allclose(
        variables("run")["w"], by_hand([0.1] * 6 + [None] + [0.1] * 5)[0], rtol=1e-5
    )


def test_skipping_ends_at_its_limit(cli):
    keys = ["trainer.on_non_finite=skip", "trainer.max_skipped_steps=5", "model.gain=3e38"]
    message = cli(*toy("Linear", *keys), status=1).err
    assert message.count("Its update is skipped") == 5
    assert "at step 6. The run has already skipped 5 updates" in message


def test_a_rollback_that_could_not_lower_the_rate_is_refused(cli):
    message = cli(*toy("StockSchedule", "trainer.on_non_finite=rollback"), status=2).err
    assert "trainer.rollback_factor" in message
    assert not Path("run").exists()


def cap_memory():
    """Leave room for 4 GiB and the process's own growth, but not for 8."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + 7 * GIB + GIB // 2
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@pytest.mark.extended
def test_a_real_allocation_failure_is_survived_and_its_decision_outlasts_a_kill(cli, spawn):
    command = toy("Hungry", "trainer.accumulation_steps=auto")
    output = kill_at(6, spawn, *command, env={"TOY_BYTES": str(GIB)}, first=cap_memory)
    assert "Each batch is now taken in 2 parts. BatchNorm now sees 4 examples" in output
    assert "It starts again with batches of 4, not 8" in output
    assert "Out of memory" not in cli(*command).err  # with all the memory that it wants
    assert stats("run", "accumulation_steps") == [2, 2]
    cli(*toy("Hungry", "trainer.accumulation_steps=2", "trainer.eval_batch_size=4", dir="told"))
    assert differences(Path("run"), Path("told")) == ["stats.json"]
    for name in ("loss", "validation_loss"):
        assert stats("run", name) == stats("told", name)
