"""No output takes the place of an input, of data or of a run's file."""

import functools
import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import launcher
from tests.support import (
    ROOT,
    class_folders,
    contents,
    picture,
    save_image,
    tiny_config,
    write_config,
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Runs on a folder, on an array and on a table, which name their data by absolute paths."""
    root = tmp_path_factory.mktemp("project")
    class_folders(root / "data", splits=[""])
    (root / "data/cat/linked.png").symlink_to(save_image(root / "store/linked.png"))
    (root / "data/bird").symlink_to(class_folders(root / "store", ["bird"], splits=[""]) / "bird")
    np.savez(root / "data.npz", images=np.stack([picture(number) for number in range(12)]))
    np.savez(root / "other.npz", images=np.zeros((2, 2, 2)))
    rows = [f"{save_image(root / f'listed/{number}.png')},{number % 2}" for number in range(12)]
    (root / "tables").mkdir()
    (root / "tables/labels.csv").write_text("\n".join(["file,label", *rows]))
    for run, data in (("run", "data"), ("on-array", "data.npz"), ("on-table", "tables/labels.csv")):
        launcher.run(
            "vae",
            config=tiny_config("vae", trainer={"max_epochs": 1}),
            data=root / data,
            dir=root / run,
        )
    shutil.copy(root / "run/config.json", root / "settings.json")
    (root / "alias.csv").symlink_to(root / "run/stats.json")
    shutil.copy(ROOT / "examples/my_model.py", root)
    (root / "theirs").mkdir()
    for name in (
        "notes.csv",
        "notes.txt",
        "index.html",
        "model.pb",
        "saved_model.pb",
        "outputs.npz",
    ):
        (root / "theirs" / name).write_text("my,notes")
    (root / "theirs/labels.csv").write_bytes(b"file,label\r\na.png,cat\r\n")
    save_image(root / "theirs/000000.png")
    return root


@pytest.mark.parametrize(
    "command",
    [
        "eval on-array --predictions data.npz",
        "eval run --data data.npz --predictions ./data/../data.npz",
        "eval on-table --predictions tables/labels.csv",
        "eval run --predictions run/stats.json",
        "eval run --predictions alias.csv",
        "eval run --config settings.json --predictions settings.json",
        "eval run --predictions my_model.py",
        "run vae --dir on-array --eval --predictions data.npz",
        "report run --out run/config.json",
        "report run --out on-array/log.log",
        "report run --out data/cat/0.png",
        "export on-array --format npz --out data.npz",
        "export run --format npz --out other.npz",
        "export on-array --format onnx --out data.npz",
        "export run --format frozen --out run/model-5.index",
        "export run --format frozen --out run/model-99.index",
        "export run --format frozen --out run/min-validation_neg_elbo.data-00000-of-00001",
        "export run --format frozen --out run/checkpoint",
        "export run --format frozen --out run/config",
        "export run --format frozen --out settings",
        "export run --format saved-model --out run/images.zip",
        "sample run --out data/cat/0.png",
        "sample run --out store/linked.png",
        "sample run --out store/bird/0.png",
        "sample on-table --out listed/3.png",
        "sample run --out run/images/epoch-0001-samples.png",
        "sample run --out data/cat/new.png",
        "eval run --predictions theirs/notes.csv",
        "eval run --predictions theirs/labels.csv",
        "eval run --predictions theirs/notes.txt",
        "report run --out theirs/index.html",
        "export run --format frozen --out theirs/model.pb",
        "export run --format saved-model --out theirs",
        "predict run store/linked.png --out theirs",
        "sample run --out theirs/000000.png",
        "sample run --out theirs",
    ],
)
def test_an_output_that_would_destroy_something_is_refused_before_anything_is_written(
    command, project, cli, monkeypatch
):
    monkeypatch.chdir(project)
    before = contents(".")
    assert "Choose another" in cli(*command.split(), status=2).err
    assert contents(".") == before


def test_exported_weights_are_not_replaced_by_their_own_export(cli, trained):
    cli("export", trained("vae"), "--format", "npz", "--out", "vae.npz")
    command = ["export", "vae", "--load", "vae.npz", "--format", "npz", "--out", "vae.npz"]
    assert "is one of the inputs" in cli(*command, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ending"), [("vqvae", "reconstruction"), ("segmentation", "overlay")]
)
def test_predict_writes_nothing_if_a_later_output_would_replace_an_input(
    name, ending, cli, trained
):
    for stem in ("a", "b", f"b-{ending}"):
        save_image(f"photos/{stem}.png")
    before = contents(".")
    assert (
        "is one of the inputs"
        in cli("predict", trained(name), "photos", "--out", "photos", status=2).err
    )
    assert contents(".") == before


@pytest.mark.slow
def test_earlier_outputs_are_replaced_even_inside_the_data_folder_or_the_run(cli):
    class_folders(".")
    cli("run", "vae", "--data", ".", "--config", write_config(tiny_config("vae")))
    for command in 2 * [
        "eval runs/vae --predictions rows.csv",
        "eval runs/vae --predictions runs/vae/rows.csv",
        "report",
        "export runs/vae --format npz --out weights.npz",
        "export runs/vae --format frozen --out runs/vae/model.pb",
        "export runs/vae --format saved-model --out saved",
        "sample runs/vae --out runs/vae/images/mine.png",
        "predict runs/vae val",
    ]:
        assert "warning" not in cli(*command.split()).err


@pytest.mark.cases(
    slow=[
        "predict detection photo.png",
        "predict vqvae photo.png",
        "export vae --format frozen --out model.pb",
        "report vae",
    ]
)
@pytest.mark.parametrize(
    "command",
    [
        "predict detection photo.png",
        "predict hovernet photo.png",
        "predict vqvae photo.png",
        "sample vae --count 2 --out folder",
        "export vae --format frozen --out model.pb",
        "report vae",
    ],
)
def test_an_earlier_output_is_known_on_another_machine(command, cli, trained, monkeypatch):
    save_image("photo.png")
    name, run, *rest = command.split()
    run = trained(run)
    for cache in (".one", ".another"):
        monkeypatch.setenv("LAUNCHER_CACHE", cache)
        cli(name, run, *rest)
    for path in Path().glob("*/*.png"):
        Image.open(path).verify()


def test_fewer_samples_are_not_mixed_with_earlier_ones(cli, trained):
    cli("sample", trained("vae"), "--count", 3, "--out", "folder")
    assert (
        "000002.png" in cli("sample", trained("vae"), "--count", 2, "--out", "folder", status=2).err
    )


@pytest.mark.cases(slow=["frozen"])
@pytest.mark.parametrize("kind", ["frozen", "saved-model", "npz"])
def test_an_export_to_a_full_disk_says_so_and_keeps_the_earlier_one(kind, cli, spawn, trained):
    flags = ["--format", kind, "--out", "out/model.npz" if kind == "npz" else "out/model"]
    cli("export", trained("resnet") / "model-5", *flags)
    before = contents("out")
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
    process = spawn("export", trained("resnet") / "model-10", *flags, first=limit)
    assert process.wait() == 1
    assert "Make room" in process.output
    assert "Traceback" not in process.output
    assert contents("out") == before


def die_in_the_output_folder(number):
    count = itertools.count()

    def hook(event, arguments):
        is_change = event in ("os.rename", "os.remove") and "/out/" in str(arguments[0])
        if is_change and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


@pytest.mark.slow
def test_a_killed_export_leaves_a_whole_model_or_none_and_the_next_leaves_no_draft(
    cli, spawn, trained
):
    flags = ["--format", "frozen", "--out", "out/model.pb"]
    cli("export", trained("vae"), *flags)
    old = contents("out")
    for number in range(3):
        dying = functools.partial(die_in_the_output_folder, number)
        assert spawn("export", trained("resnet"), *flags, first=dying).wait() == -signal.SIGKILL
        assert not Path("out/model.pb").exists() or old.items() <= contents("out").items()
    cli("export", trained("resnet"), *flags)
    assert contents("out").keys() == old.keys()


READS_A_TABLE = """
from pathlib import Path
from tests.toys import Linear, ToySettings
class Settings(ToySettings):
    table: Path | None = None
    others: tuple[str, ...] = ()
class Mine(Linear):
    Settings = Settings
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "b.csv"])
def test_a_file_that_a_models_own_key_names_is_an_input(name, cli):
    Path("mine.py").write_text(READS_A_TABLE)
    Path(name).write_text("1,2,3")
    cli("run", "mine.py:Mine", "--set=model.table=a.csv", "--set=model.others=[b.csv]")
    assert "one of the inputs" in cli("eval", "runs/Mine", "--predictions", name, status=2).err
    assert Path(name).read_text() == "1,2,3"


@pytest.mark.slow
def test_earlier_predictions_in_the_data_folder_are_replaced_on_another_machine(cli, monkeypatch):
    class_folders(".")
    cli("run", "vae", "--data", ".", "--config", write_config(tiny_config("vae")))
    for cache in (".one", ".another"):
        monkeypatch.setenv("LAUNCHER_CACHE", cache)
        cli("eval", "runs/vae", "--predictions", "rows.csv")
    assert Path("rows.csv").read_text().startswith("file,")
