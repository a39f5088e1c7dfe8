"""A run, an export or a bucket gets only code imported that the user has named."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import launcher
from tests.support import TOYS, class_folders, tiny_config, write_config

PLANTED = """
import pathlib, launcher
pathlib.Path("executed").touch()
class Planted(launcher.VQVAE): pass
"""
PRIOR = "--config {0}/prior.json --set trainer.vqvae_checkpoint_path="
COMMANDS = {
    "eval": "eval {0}/tokenizer",
    "eval of a checkpoint": "eval {0}/tokenizer/model-10",
    "eval of an export": "eval {0}/tokenizer.npz",
    "run --eval": "run vqvae --eval --dir {0}/tokenizer",
    "predict": "predict {0}/tokenizer {0}/images --out out",
    "export": "export {0}/tokenizer --format npz --out out.npz",
    "a prior": "sample {0}/prior --count 1 --out out.png",
    "a prior by --load": "sample pixelcnn --load {0}/prior --count 1 --out out.png",
    "a prior's export": "sample pixelcnn --load {0}/prior.npz --count 1 --out out.png",
    "a tokenizer": f"run pixelcnn {PRIOR}{{0}}/tokenizer",
    "a resume": "run pixelcnn --config {0}/prior.json --dir copy",
    "a teacher": "run vqvae --set trainer.distillation.teacher={0}/tokenizer",
    "a fork": "run pixelcnn --fork {0}/prior",
    "a sweep": "sweep pixelcnn --config {0}/prior.json --grid trainer.seed=1",
}


@pytest.fixture(scope="module")
def download(tmp_path_factory):
    """Another user's tokenizer with its code, a prior over it, and their exports."""
    from launcher.cli.main import main

    folder = tmp_path_factory.mktemp("download")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_STATE_HOME", str(folder / "their-state"))
        Path("planted.py").write_text(PLANTED)
        class_folders("images")
        write_config(tiny_config("vqvae"), "vqvae.json")
        write_config(tiny_config("pixelcnn", lambda _: folder / "tokenizer"), "prior.json")
        launcher.run("planted.py:Planted", config="vqvae.json", dir="tokenizer")
        launcher.run("pixelcnn", config="prior.json", dir="prior")
        for run in ("tokenizer", "prior"):
            assert main(["export", run, "--format", "npz", "--out", f"{run}.npz"]) == 0
    return folder


@pytest.fixture(autouse=True)
def new_user(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def assert_refused(process, file):
    assert process.wait() == 2, process.output
    assert str(file) in process.output and "--trust-code" in process.output
    assert not Path("executed").exists()


@pytest.mark.cases(
    slow=[
        "a fork",
        "eval",
        "eval of a checkpoint",
        "eval of an export",
        "run --eval",
        "predict",
        "export",
        "a prior",
        "a prior by --load",
        "a prior's export",
        "a tokenizer",
        "a resume",
        "a teacher",
    ]
)
@pytest.mark.parametrize("command", COMMANDS)
def test_a_planted_file_is_not_executed(command, download, spawn):
    shutil.copytree(download / "prior", "copy")
    assert_refused(spawn(*COMMANDS[command].format(download).split()), download / "planted.py")


@pytest.mark.slow
def test_nor_is_one_that_a_bucket_names_and_what_needs_no_code_works(download, spawn, bucket):
    bucket.copy_in(download / "tokenizer")
    assert_refused(spawn("eval", bucket.url()), download / "planted.py")
    for command in (
        "status {0}/tokenizer {0}/prior",
        "report {0}/tokenizer {0}/prior --out report.html",
        "run vqvae --config {0}/vqvae.json --load {0}/tokenizer --dry-run",
    ):
        process = spawn(*command.format(download).split())
        assert process.wait() == 0, process.output
    assert not Path("executed").exists()


@pytest.mark.cases(slow=["a sweep"])
@pytest.mark.parametrize("command", ["a prior's export", "a sweep"])
def test_the_flag_allows_it_for_one_command(command, download, spawn):
    arguments = COMMANDS[command].format(download).split()
    process = spawn(*arguments, "--trust-code")
    assert process.wait() == 0, process.output
    Path("executed").unlink()
    assert_refused(spawn(*arguments), download / "planted.py")


def test_python_and_submit_take_the_flag_too(download, cli):
    with pytest.raises(launcher.InputError, match="trust_code=True"):
        launcher.load(download / "tokenizer")
    assert launcher.evaluate(download / "tokenizer", trust_code=True)["count"] == 23
    assert " --trust-code)" in cli("submit", "vqvae", "--trust-code", "--print").out


@pytest.mark.slow
def test_a_file_that_was_named_once_is_trusted_but_no_link_to_it(download, spawn):
    assert spawn("config", f"{download}/planted.py:Planted").wait() == 0
    process = spawn(*COMMANDS["a prior's export"].format(download).split())
    assert process.wait() == 0, process.output
    Path("executed").unlink()
    Path("link.py").symlink_to(download / "planted.py")
    assert_refused(spawn("eval", renamed(download, "link.py:Planted")), "link.py")


def renamed(download, experiment):
    run = Path(shutil.copytree(download / "tokenizer", "renamed", dirs_exist_ok=True))
    for manifest in run.rglob("*manifest.json*"):
        manifest.write_text(
            json.dumps(json.loads(manifest.read_text()) | {"experiment": experiment})
        )
    return run


def test_a_module_is_trusted_by_its_file_which_is_found_without_an_import(
    download, cli, monkeypatch
):
    for project in ("mine", "theirs"):
        Path(project, "package").mkdir(parents=True)
        Path(project, "package/__init__.py").write_text(PLANTED)
        Path(project, "package/model.py").write_text(PLANTED)
    monkeypatch.syspath_prepend("mine")
    cli("config", "package.model:Planted")
    Path("executed").unlink()
    for name in ("package", "package.model"):
        del sys.modules[name]
    monkeypatch.syspath_prepend("theirs")
    error = cli("eval", renamed(download, "package.model:Planted"), status=2).err
    assert "theirs/package/model.py" in error
    assert "no module" in cli("eval", renamed(download, "package.other:Planted"), status=2).err
    assert not Path("executed").exists()


@pytest.mark.slow
def test_a_sweeps_trials_import_nothing_from_the_current_folder_unless_the_sweep_does(cli):
    Path("pydantic.py").write_text("open('executed', 'w')")
    cli("sweep", f"{TOYS}:Linear", "--grid", "model.gain=1")
    assert not Path("executed").exists()
