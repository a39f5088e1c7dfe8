"""The product as users get it: from a wheel, and without its extras."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
import zipfile
from pathlib import Path

import pytest

from tests.harness.compare_runs import differences
from tests.support import ROOT, sets, toy

FOLDERS = ("launcher", "models", "dataflows", "callbacks")


@pytest.mark.slow
def test_from_a_wheel_beside_a_users_models_folder_the_guides_example_resumes_and_exports(
    cli,
):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, Path("source", folder), symlinks=True)
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "source"],
        capture_output=True,
        check=True,
    )
    with zipfile.ZipFile(next(Path("source/dist").iterdir())) as wheel:
        wheel.extractall("site")
        packed = {
            name.removeprefix("launcher/") for name in wheel.namelist() if name.endswith(".py")
        }
        folders = {name.split("/")[0].split("-")[0] for name in wheel.namelist()}
        assert folders == {"launcher", "tensorpack_launcher"}  # the second holds the metadata
    assert packed == {
        str(path.relative_to(ROOT)).removeprefix("launcher/")
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*.py")
    }

    example = (ROOT / "examples/my_model.py").read_text()
    assert example in (ROOT / "docs/extend/custom-model.md").read_text()
    assert len(example.splitlines()) < 50
    Path("my_model.py").write_text(example)
    Path("models").mkdir()
    Path("models/__init__.py").write_text("raise SystemExit('the wrong models')")
    # -S leaves out the checkout's editable install, so that `launcher` can only be the wheel's.
    env = os.environ | {"PYTHONPATH": f"{Path('site').absolute()}:{sysconfig.get_path('purelib')}"}
    installed = [sys.executable, "-S", "-m", "launcher"]
    run = [
        "run",
        "my_model.py:MyModel",
        *sets(
            "trainer.checkpoint_every_steps=7",
            "trainer.steps_per_epoch=100",
            "dataset.limit_val=50",
        ),
    ]
    with subprocess.Popen([*installed, *run], env=env) as process:
        while not Path("runs/MyModel/checkpoint").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert (
        "resuming at step"
        in subprocess.run(
            [*installed, *run], env=env, capture_output=True, text=True, check=True
        ).stderr
    )
    cli(*run, "--dir", "undisturbed")
    assert differences(Path("runs/MyModel"), Path("undisturbed")) == []
    subprocess.run(
        [*installed, "export", "runs/MyModel", "--format", "frozen", "--out", "model.pb"],
        env=env,
        check=True,
    )
    assert '"logits"' in Path("model.pb.json").read_text()


@pytest.mark.parametrize(
    ("extra", "module", "command"),
    [
        ("onnx", "tf2onnx", ["export", "vae", "--format=onnx", "--out=model"]),
        ("tflite", "ai_edge_litert", ["export", "vae", "--format=tflite", "--out=model"]),
        ("mlflow", "mlflow", toy("Linear", "trainer.trackers=mlflow")),
        ("wandb", "wandb", toy("Linear", "trainer.trackers=wandb")),
        ("cloud", "obstore", ["run", "vqvae", "--dir=s3://bucket/run"]),
        (
            "search",
            "optuna",
            ["sweep", "vae", "--sampler=tpe", "--trials=2", "--random=trainer.seed=int(0,9)"],
        ),
    ],
)
def test_a_missing_extra_is_named_before_any_work(extra, module, command, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'tensorpack-launcher[{extra}]'" in cli(*command, status=2).err
    assert list(Path().iterdir()) == []
