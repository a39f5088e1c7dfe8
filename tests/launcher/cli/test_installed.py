"""The product as users get it: from a wheel, with the README in hand."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
import zipfile
from pathlib import Path

import pytest

from tests.harness.compare_runs import differences
from tests.support import ROOT, saved_step, sets, toy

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
    assert example in (ROOT / "docs/own-experiment.md").read_text()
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


@pytest.mark.slow
def test_the_readmes_quick_start_runs(cli):
    section = (ROOT / "README.md").read_text().partition("## Quick start")[2].partition("\n## ")[0]
    commands = [
        shlex.split(line, comments=True)
        for line in re.findall(r"(?m)^python -m launcher (.*)", section)
    ]
    assert len(commands) >= 5
    shorter = sets("trainer.steps_per_epoch=2", "dataset.limit_train=64", "dataset.limit_val=16")
    commands.remove(["doctor"])  # test_doctor.py runs it
    for command in commands:
        cli(*command, *(shorter if command[0] == "run" else []))
    assert Path("report.html").exists()


@pytest.mark.slow
def test_the_tutorials_commands_run(public_data, cli, spawn):
    for number, photo in enumerate(sorted(public_data.glob("imagenet-200/val/*/*"))[:20]):
        folder = Path("photos", ("cat", "dog")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder)
    smaller = sets("model.image_shape=[32, 32]", "trainer.batch_size=4", "trainer.max_epochs=2")
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text()))
    said = ""
    for line in blocks.splitlines():
        killer, _, rest = line.partition("python -m launcher ")
        command = shlex.split(rest) + (smaller if rest.startswith("run") else [])
        if killer:
            process = spawn(*command)
            process.wait_until(lambda: saved_step("runs/classifier"))
            process.kill()
        else:
            said += "".join(cli(*command))
    assert "resuming at step" in said
    assert re.search(r"(?s)float32.*int8", said)
    assert Path("model.onnx").stat().st_size < 13e6  # a byte for each of 11.2 million weights
    assert json.loads(Path("model.onnx.json").read_text())["class_names"] == ["cat", "dog"]
    assert all(Path(name).exists() for name in ("sheet.png", "rows.csv", "report.html"))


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


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_config_reference_is_what_the_settings_classes_say():
    from scripts.config_reference import page

    assert (ROOT / "docs/config.md").read_text() == page(), (
        "run: python -m scripts.config_reference"
    )
