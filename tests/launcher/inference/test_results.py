import base64
import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorpack

import launcher
from launcher.assembly.request import Request
from launcher.inference.trained import open_trained
from tests.support import picture, stats, toy
from tests.toys import Scripted

SCRIPT = "<script>alert(1)</script>"


@pytest.fixture
def runs(cli, stop_after):
    cli(*toy("Linear", dir="runs/=1+1"))
    stop_after(5)
    cli(*toy("Linear", "trainer.seed=1", dir=f"runs/{SCRIPT}"), status=143)
    stop_after(6)
    cli(*toy("Linear", "trainer.seed=1", dir=f"runs/{SCRIPT}"), status=143)
    cli(*toy("Linear", "model.bad_step=2", dir="runs/bad"), status=1)


def test_status_gives_state_progress_best_and_the_keys_that_differ(runs, cli, monkeypatch):
    rows = json.loads(cli("status", "runs", "--json").out)
    assert [(row["state"], row["epochs"], row["global_step"]) for row in rows] == [
        ("stopped", 1, 6),
        ("finished", 2, 8),
        ("failed", 0, 0),
    ]
    assert "nan at step 2" in rows[2]["reason"]
    assert rows[1]["best_value"] == min(stats("runs/=1+1", "validation_loss"))
    assert rows[0]["config"] == {"model.bad_step": -1, "trainer.seed": 1}
    monkeypatch.setenv("COLUMNS", "250")
    assert len(cli("status").out.splitlines()) == 4
    monkeypatch.chdir("runs")
    assert [row["run"] for row in csv.DictReader(io.StringIO(cli("status", ".", "--csv").out))] == [
        SCRIPT,
        "'=1+1",
        "bad",
    ]


COMPARE = """
import sys, numpy as np
def compare(name, found):
    wanted = dict(np.load(f"{name}.npz")); del wanted["image"]
    if wanted.pop("mask", None) is not None:  # where two classes tie, rounding chooses
        labels = np.array(found["mask"])[..., None]
        chosen = np.take_along_axis(wanted["probabilities"], labels, -1)[..., 0]
        np.testing.assert_allclose(chosen, wanted["probabilities"].max(-1), atol=1e-4, err_msg=name)
    for key in wanted:
        np.testing.assert_allclose(found[key], wanted[key], atol=1e-4, err_msg=name)
"""
LOADERS = {
    "tensorflow": """
import tensorflow as tf
for name in sys.argv[1:]:
    wanted = dict(np.load(f"{name}.npz")); x = wanted.pop("image")
    loaded = tf.saved_model.load(f"{name}.saved-model")
    saved = loaded.signatures["serving_default"](image=tf.constant(x))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.GraphDef.FromString(open(f"{name}.frozen", "rb").read())
        tf.import_graph_def(graph, name="")
        frozen = session.run({key: f"{key}:0" for key in wanted}, {"image:0": x})
    compare(name, saved); compare(name, frozen)
assert not {"launcher", "tensorpack"} & set(sys.modules)
""",
    "onnxruntime": """
import onnxruntime
for name in sys.argv[1:]:
    wanted = dict(np.load(f"{name}.npz")); x = wanted.pop("image")
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    compare(name, dict(zip(wanted, session.run(list(wanted), {"image": x}))))
assert "tensorflow" not in sys.modules
""",
}


@pytest.mark.slow
def test_exports_match_the_checkpoint_in_processes_that_have_only_their_runtime(trained, cli):
    names = ["vqvae", "vae", "embedding", "resnet", "segmentation", "hovernet", "detection"]
    for name in names:
        for kind in ("saved-model", "frozen", "onnx"):
            cli("export", trained(name), "--format", kind, "--out", f"{name}.{kind}")
        opened, described = (
            open_trained(str(trained(name)), Request()),
            json.loads(Path(f"{name}.onnx.json").read_text()),
        )
        assert described["class_names"] == list(opened.model.class_names)
        size = [side or 37 for side in described["inputs"]["image"]["shape"][1:3]]
        x = np.stack([picture(seed, size) for seed in range(5)])
        np.savez(
            name,
            image=x,
            **opened.model.predictor(opened.model.serve, opened.pretrained.weights)(x),
        )
    assert b"BatchNorm" not in Path("resnet.frozen").read_bytes()
    assert b"gamma" not in Path("resnet.frozen").read_bytes()
    plain = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    for code in LOADERS.values():
        done = subprocess.run(
            [sys.executable, "-c", COMPARE + code, *names],
            capture_output=True,
            text=True,
            env=plain,
            check=False,
        )
        assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.cases(slow=["resnet"])
@pytest.mark.parametrize("name", ["resnet", "pixelcnn"])
def test_an_exported_npz_evaluates_as_its_run_does(name, trained, cli):
    cli("export", trained(name), "--format", "npz", "--out", "weights.npz")
    assert (
        cli("eval", name, "--load", "weights.npz", "--json").out
        == cli("eval", trained(name), "--json").out
    )


def test_the_benchmark_times_the_export_at_one_image_and_at_32(trained, cli, monkeypatch):
    from launcher.inference.export import comparison as export_check
    from launcher.inference.export import formats as export_formats

    write, open_frozen = export_formats.FORMATS["frozen"][:2]
    clock = SimpleNamespace(seconds=0.0)

    def open_timed(*arguments):
        network = open_frozen(*arguments)

        def call(images):  # On this clock, a call takes 0.18 s, and 0.01 s more for each image.
            clock.seconds += 0.18 + 0.01 * len(images)
            return network(images)

        return call

    monkeypatch.setitem(export_formats.FORMATS, "frozen", export_formats.Format(write, open_timed))
    monkeypatch.setattr(export_check, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    command = ["export", trained("vae"), "--benchmark", "--format"]
    assert cli(*command, "frozen", "--out", "model.pb").out.splitlines()[1:] == [
        "latency: 190.00 ms at batch 1",
        "throughput: 64 images/s at batch 32",
    ]
    assert "--benchmark needs" in cli(*command, "npz", "--out", "model.npz", status=2).err
    assert not Path("model.npz").exists()


@pytest.mark.slow
def test_the_npz_of_a_trusted_custom_model_is_evaluated_as_its_run_is(cli):
    cli(*toy("Linear"))
    cli("export", "run", "--format", "npz", "--out", "weights.npz")
    assert cli("eval", "weights.npz", "--json").out == cli("eval", "run", "--json").out


@pytest.mark.slow
def test_an_export_that_differs_is_not_written_and_other_folders_are_spared(
    trained, cli, monkeypatch
):
    from launcher.inference.export import formats as export_formats

    Path("mine").mkdir()
    Path("mine/file").touch()
    assert (
        "left alone"
        in cli("export", trained("vae"), "--format", "saved-model", "--out", "mine", status=2).err
    )
    write, open_frozen = export_formats.FORMATS["frozen"][:2]
    monkeypatch.setitem(
        export_formats.FORMATS,
        "frozen",
        export_formats.Format(write, lambda *all: lambda x: open_frozen(*all)(255 - x)),
    )
    assert (
        "differs"
        in cli("export", trained("vae"), "--format", "frozen", "--out", "wrong.pb", status=1).err
    )
    assert not Path("wrong.pb").exists()


@pytest.mark.slow
def test_the_report_shows_the_pictures_of_the_epoch_whose_score_it_gives(cli):
    def draw(callback):
        callback.trainer.monitors.put_image("confusion", np.full((1, 2, 2, 1), callback.epoch_num))

    model = type(
        "Mine", (Scripted,), {"callbacks": lambda _: [tensorpack.CallbackFactory(trigger=draw)]}
    )
    launcher.run(model, dir="run", set=["model.scores=[3, 1, 2]", "trainer.max_epochs=3"])
    cli("report", "run")
    page = Path("report.html").read_text()
    (shown,) = re.findall('<img alt="" src="data:image/png;base64,([^"]*)', page)
    assert base64.b64decode(shown) == Path("run/images/epoch-0002-confusion.png").read_bytes()
    assert "confusion, epoch 2 (best)" in page
