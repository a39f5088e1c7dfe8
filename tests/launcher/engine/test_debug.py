"""A mistake in a model leads to its cause with one command."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import launcher
from tests.support import ROOT, TOYS, assert_close, contents, eagerly, sets, stream_order, variables
from tests.toys import X

SOURCE = ROOT / "tests/planted.py"
PLANTED, ONE_BAD = f"{SOURCE}:Planted", f"{SOURCE}:OneBadExample"


@pytest.fixture(autouse=True)
def nothing_typed(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO())


def line_of(bug):
    lines = SOURCE.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {bug}"))


def debugged(cli, *assignments):
    return json.loads(cli("debug", PLANTED, "--json", *sets(*assignments)).out)


def test_a_sound_model_has_no_findings_and_no_run(cli):
    out = cli("debug", PLANTED).out
    assert "the loss fell" in out
    assert "No problem was found." in out
    assert re.search(r"conv1 +16x16x16x16 +1,168 ", out)  # 3 * 3 * 8 * 16 + 16
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("assignment", "finding"),
    [
        (
            "model.bug=log",
            rf"(?s)The loss is nan.*\(Log\), which gives -inf.*line {line_of('log')}",
        ),
        ("model.bug=root", rf"(?s)A gradient is not finite.*SqrtGrad.*line {line_of('root')}"),
        ("model.bug=detached", "get no gradient, so they never learn: conv0/W, conv0/b"),
        ("model.bug=unscaled", r"conv0, takes values from \d+ to 25\d. .*divide by 255"),
        ("model.learning_rate=1", "The learning rate of 1 is too high"),
    ],
    ids=["log", "root", "detached", "unscaled", "rate"],
)
def test_debug_names_a_planted_bug_and_nothing_else(cli, assignment, finding):
    (found,) = debugged(cli, assignment)["findings"]
    assert re.search(finding, found)


def test_debug_names_too_few_outputs(cli):
    error = cli("debug", PLANTED, "--set=model.bug=outputs", status=2).err
    assert "has 2 outputs for its labels, but the data has 7 classes" in error


@pytest.mark.parametrize(
    "layout",
    [["trainer.cpu_towers=2", "trainer.accumulation_steps=2"], ["trainer.prefetch_to_device=true"]],
    ids=["towers", "staged"],
)
def test_the_gradients_are_the_total_batchs_however_it_is_divided(cli, layout):
    whole, divided = debugged(cli), debugged(cli, *layout)
    for ours, theirs in zip(divided["layers"], whole["layers"], strict=True):
        assert ours["gradient_norm"] == pytest.approx(theirs["gradient_norm"], rel=1e-4)
    assert divided["overfit_losses"][:5] == pytest.approx(whole["overfit_losses"][:5], rel=1e-3)


def test_pdb_stops_on_the_users_line_with_arrays_that_agree_with_the_table():
    typed = (
        "p type(x).__name__, x.shape, bug\np 'mean', float(x.mean()), float((x == 0).mean())\nc\n"
    )
    command = [sys.executable, "-m", "launcher", "debug", PLANTED, "--json"]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert f"planted.py({line_of('breakpoint')})build_graph()" in done.stderr
    assert "-> launcher.breakpoint(x=x, labels=labels)" in done.stderr
    assert "('ndarray', (16, 16, 16, 8), '')" in done.stderr
    seen = map(float, re.search(r"'mean', (\S+), (\S+)\)", done.stderr).groups())
    first = json.loads(done.stdout)["layers"][0]
    assert [first["mean"], first["zeros"]] == pytest.approx(list(seen), rel=1e-4)


def test_debug_starts_from_the_run_that_dir_names_and_leaves_it_alone(cli):
    fresh = debugged(cli)["loss"]
    assert "(Pdb)" not in "".join(cli("run", PLANTED, "--set=trainer.max_epochs=8"))
    before = contents("runs")
    assert debugged(cli)["loss"] == fresh
    assert json.loads(cli("debug", PLANTED, "--dir=runs/Planted", "--json").out)["loss"] < fresh
    assert contents("runs") == before


@pytest.mark.parametrize(
    ("bug", "cause"), [("shape", "are 1024 and 1000"), ("index", "is not in [0, 1)")]
)
@pytest.mark.parametrize("command", ["run", "debug"])
def test_an_error_ends_with_the_users_line(cli, command, bug, cause):
    err = cli(command, PLANTED, f"--set=model.bug={bug}", "--dir=run", status=1).err
    message = err[err.index("error:") :]
    assert len(message.splitlines()) < 15
    assert f'"{SOURCE}", line {line_of(bug)}, in build_graph' in message
    assert cause in message
    assert "launcher/engine" not in message
    assert "launcher/engine" in Path(re.search(r"trace is in (\S+)", message)[1]).read_text()
    if (command, bug) == ("run", "index"):
        (run,) = json.loads(cli("status", "run", "--json").out)
        assert re.fullmatch(rf"planted.py:{line_of(bug)}: InvalidArgumentError: .*", run["reason"])


def test_a_syntax_error_is_named_by_its_line(cli):
    Path("mine.py").write_text("import launcher\n\nclass Mine(launcher.Experiment)\n")
    err = cli("run", "mine.py:Mine", status=1).err
    assert 'mine.py", line 3' in err
    assert len(err.splitlines()) < 6


def test_tf_print_reaches_the_terminal_in_training_and_evaluation(cli):
    err = cli(
        "run", PLANTED, "--set=model.bug=print", "--set=trainer.num_examples_to_generate=0"
    ).err
    assert err.count("labels [16] True\n") == 4
    assert err.count("labels [16] False\n") == 1
    assert err.count("in a cond\n") == err.count("in a function [16 7]\n") == 5
    assert err.count("backwards\n") == 4
    model = launcher.load("runs/Planted")  # which has no labels to print
    assert model(np.zeros((1, 16, 16, 3), np.uint8))["logits"].shape == (1, 7)


def test_a_fault_on_every_tower_is_not_blamed_on_the_first_ones_examples(cli):
    err = cli("run", PLANTED, *sets("model.bug=log", "trainer.cpu_towers=2"), status=1).err
    assert re.search("The examples of the batch: .*, and 8 more", err)


@pytest.mark.slow
@pytest.mark.parametrize("example", ["dcgan.py:DCGAN", "keras_classifier.py:KerasClassifier"])
def test_each_layer_has_an_output_of_its_own_for_the_batch(cli, example):
    layers = json.loads(cli("debug", f"{ROOT}/examples/{example}", "--json").out)["layers"]
    assert all(len(layer["shape"]) > 1 for layer in layers)
    assert len({layer["mean"] for layer in layers}) == len(layers)


@pytest.mark.parametrize(
    "layout",
    [
        [],
        ["trainer.cpu_towers=2", "trainer.accumulation_steps=2"],
        ["trainer.prefetch_to_device=true"],
    ],
    ids=["simple", "towers", "staged"],
)
def test_a_loss_that_is_not_finite_names_the_example_and_the_op(cli, layout):
    err = cli("run", ONE_BAD, *sets(*layout), status=1).err
    step = list(stream_order(32, 32)).index(21) // 8 + 1
    assert f"at step {step}." in err
    assert "The examples at fault: number-21.txt\n" in err
    assert re.search(rf"(?s)\(RealDiv\), which gives inf in 1 of.*line {line_of('inverse')},", err)


def test_weights_that_an_earlier_gradient_broke_are_named(cli):
    err = cli("run", f"{SOURCE}:BadGradient", status=1).err
    assert "at step 2." in err
    assert "The variable weight has nan" in err


def test_histograms_and_the_graph_reach_tensorboard_and_change_no_bit(cli):
    cli("run", PLANTED, "--dir=plain")
    cli("run", PLANTED, "--dir=run", "--set=trainer.histogram_every_steps=2")
    assert_close(variables("run"), variables("plain"), 0)
    events = EventAccumulator("run", {"histograms": 0}).Reload()
    assert "conv0/Conv2D" in {node.name for node in events.Graph().node}
    assert [event.step for event in events.Histograms("gradients/conv0/W")] == [2, 4]
    last, weights = events.Histograms("weights/conv0/W")[-1], variables("run")["conv0/W"]
    shown = last.histogram_value
    assert (shown.num, sum(shown.bucket), shown.max) == (216, 216, weights.max())
    assert shown.sum == pytest.approx(np.sum(weights, dtype=float))


def test_a_breakpoint_outside_a_graph_does_nothing():
    assert eagerly(lambda: launcher.breakpoint(x=tf.ones(2))) is None


def test_the_range_test_blows_up_where_the_curvature_says_and_suggests_a_rate_below(cli):
    keys = sets("trainer.optimizer=momentum", "trainer.momentum=0", "trainer.batch_size=64")
    command = ["debug", f"{TOYS}:Linear", "--find-rate", "--json", *keys]
    found = json.loads(cli(*command, *sets("model.gain=10")).out)
    rows = np.c_[X, np.ones(len(X))]
    limit = 2 / np.linalg.eigvalsh(10 * rows.T @ rows / len(X)).max()  # of gradient descent
    assert limit < found["rates"][-1] < 10 * limit
    assert limit / 30 < found["suggested"] < limit / 3
    assert [path.name for path in Path().iterdir()] == ["find-rate.png"]
    assert json.loads(cli(*command, *sets("model.gain=0")).out)["suggested"] is None
    assert json.loads(cli(*command, *sets("trainer.batch_size=8")).out)["suggested"]
