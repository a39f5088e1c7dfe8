import json
import os
import pty
import subprocess
import sys
import termios
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import launcher
from launcher.core.environment import usable_cpus
from tests.harness.compare_runs import differences
from tests.support import (
    TOYS,
    class_folders,
    contents,
    sets,
    stats,
    tiny_config,
    toy,
    validation_scores,
    variables,
    write_config,
)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["vqvea"], "Did you mean vqvae?"),
        (["vqvae", "--set", "model.num_embedings=3"], "Did you mean model.num_embeddings?"),
        (["vqvae", "--set", "trainer.batch_size=0"], "trainer.batch_size"),
        (["vqvae", "--set", "nonsense"], "KEY=VALUE"),
        (["vqvae", "--config", "absent.json"], "absent.json"),
        (["vqvae", "--data", "absent"], "absent does not exist"),
        (["vqvae", "--data", "."], "holds no images"),
        (["vqvae", "--set", "dataset.name=fashionmnist"], "Did you mean fashion-mnist?"),
        (["vqvae", "--set", "trainer.cpu_towers=3"], "multiple of 3"),
        (["vqvae", "--gpus", "99"], "--gpus 99"),
        (["vqvae", "--set", "trainer.num_gpus=99"], "trainer.num_gpus is 99"),
        (["vqvae", "--trainer", "horovod"], "trainer.type"),
        (["vqvae", "--load", "absent.npz"], "absent.npz"),
        (["pixelcnn"], "python -m launcher run vqvae"),
        ([f"{TOYS}:Lineal"], "Did you mean Linear?"),
        (["no.such.module:Model"], "no.such.module"),
    ],
)
def test_bad_input_exits_2_before_any_folder_is_made(arguments, expected, cli):
    assert expected in cli("run", *arguments, status=2).err
    assert not list(Path().iterdir())


def test_a_run_folder_has_what_tensorpack_users_expect(trained):
    run = trained("vqvae")
    assert set(stats(run)[0]) >= {
        "epoch_num",
        "global_step",
        "learning_rate",
        "images_per_second",
        "validation_mse",
    }
    assert variables(run)["global_step"] == 10
    assert "tensorpack" in (run / "log.log").read_text()
    assert zipfile.ZipFile(run / "images.zip").namelist() == [
        f"images/epoch-000{n}-{name}.png"
        for n in (1, 2)
        for name in ("mistakes", "reconstructions")
    ]
    assert json.loads((run / "config.json").read_text())["model"]["image_shape"] == [32, 32, 3]


@pytest.mark.slow
def test_force_restarts_a_run_but_spares_the_users_files_and_folders(cli):
    cli(*toy("Linear"))
    Path("run/notes.txt").write_text("mine")
    before = contents("run")
    cli(*toy("Linear", "trainer.freeze=nothing"), "--force", status=2)
    assert contents("run") == before
    cli(*toy("Linear", "trainer.max_epochs=1", "trainer.seed=1"), "--force")
    assert (stats("run", "epoch_num"), Path("run/notes.txt").read_text()) == ([1], "mine")
    assert not list(Path("run").glob("model-8*"))
    for name in ("manifest.json", ".manifest.json.copy"):
        Path("run", name).unlink()
    before = contents("run")
    assert "--load run/model-4" in cli(*toy("Linear"), "--force", status=2).err
    assert contents("run") == before


def test_dry_run_and_fake_leave_nothing_behind(cli):
    assert (
        "662,723 parameters" in cli("run", "vqvae", "--dry-run", *sets("trainer.batch_size=2")).out
    )
    assert (
        "epoch 2/2"
        in cli(
            "run",
            "vqvae",
            "--fake",
            "--data",
            "absent",
            "--config",
            write_config(tiny_config("vqvae")),
        ).err
    )
    assert [path.name for path in Path().iterdir()] == ["config.json"]


@pytest.mark.slow
def test_without_a_terminal_there_are_only_our_plain_lines_and_with_one_a_bar():
    command = [
        sys.executable,
        "-m",
        "launcher",
        *toy(
            "Linear", "trainer.steps_per_epoch=4", "trainer.max_epochs=1", "trainer.num_parallel=0"
        ),
    ]
    plain = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True
    )
    assert plain.stdout == ""
    lines = [
        line.split()[0] for line in plain.stderr.splitlines() if not line.startswith("  epoch")
    ]
    assert lines == ["Linear:", "data:", "trainer:", "epoch", "Finished."]
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    with subprocess.Popen(
        [*command, "--force"], stderr=theirs, env=os.environ | {"TOY_ACT": "slow"}
    ) as process:
        os.close(theirs)
        shown = b""
        while b"Finished" not in shown:
            shown += os.read(ours, 4096)
    assert process.returncode == 0
    assert all(word in shown for word in (b"%|", b"loss", b"images/s", b"left"))


def test_help_list_status_and_check_data_do_not_import_tensorflow(trained):
    script = (
        "import sys; from launcher.cli.main import main;assert [main(a) for a in (['--help'], "
        f"['list'], ['status', {str(trained('vqvae'))!r}], ['check-data', '{class_folders('d')}'])]"
        " == [0] * 4;assert 'tensorflow' not in sys.modules"
    )
    assert (
        "hovernet"
        in subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout
    )


@pytest.mark.slow
def test_the_python_api_can_be_called_twice_with_a_class():
    from tests.toys import Linear

    first, second = (
        launcher.run(Linear, dir=name, config={"trainer": {"max_epochs": 3}}) for name in "ab"
    )
    assert differences(Path("a"), Path("b")) == []
    assert launcher.evaluate("a") == {"count": 13} | validation_scores(first[-1])
    assert launcher.evaluate(Linear, load="b")["loss"] == second[-1]["validation_loss"]
    with pytest.raises(launcher.InputError, match="trainer.seed"):
        launcher.run(Linear, dir="a", set=["trainer.seed=1"])


def test_an_error_in_the_users_file_shows_its_own_traceback(cli):
    Path("broken.py").write_text("import launcher\nimport not_installed\n")
    assert 'broken.py", line 2' in cli("run", "broken.py:Model", status=1).err


@pytest.mark.slow
def test_an_entry_point_registers_an_experiment(cli, monkeypatch, tmp_path):
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("plugin-1.dist-info/entry_points.txt").write_text(
        "[launcher.experiments]\nline = tests.toys:Linear\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "tests.toys:Linear" in cli("list").out
    cli("run", "line")
    assert json.loads(cli("run", "line", "--eval", "--json").out)["count"] == 13


@pytest.mark.cases(slow=["replicated", "parameter-server"])
@pytest.mark.parametrize("trainer", ["simple", "replicated", "parameter-server"])
def test_an_existing_model_desc_runs_with_stock_layers_and_callbacks_and_resumes_exactly(
    trainer, cli, stop_after
):
    command = toy(
        "Adopted",
        f"trainer.type={trainer}",
        f"trainer.cpu_towers={1 if trainer == 'simple' else 2}",
    )
    cli(*command, "--dir", "undisturbed")
    stop_after(3)
    cli(*command, status=143)
    cli(*command)
    assert differences(Path("run"), Path("undisturbed")) == []
    assert stats("run", "learning_rate") == [0.01, 0.002]
    assert {"cost", "stock_cost", "validation_error"} <= set(stats("run")[0])
    assert "optimizer/beta1_power" in variables("run")
    assert variables("run")["bn/mean/EMA"].any()
    scores = json.loads(
        cli("eval", "run/model-8", "--json", *sets("trainer.eval_batch_size=3")).out
    )
    assert (scores["count"], scores["loss"]) == (
        11,
        pytest.approx(stats("run", "validation_loss")[-1]),
    )
    cli("export", "run", "--format", "frozen", "--out", "model.pb")
    assert "BatchNorm" not in str(
        [node.op for node in tf.compat.v1.GraphDef.FromString(Path("model.pb").read_bytes()).node]
    )


def test_tensorpacks_affine_augmentation_works():
    from tensorpack.dataflow import imgaug

    assert (
        imgaug.Affine(rotate_max_deg=20, scale=(1, 2))
        .augment(np.full((8, 8, 3), 7, np.uint8))
        .mean()
        == 7
    )


def test_a_containers_quota_caps_the_cpus(tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cpus(tmp_path) == 1
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cpus(tmp_path) == len(os.sched_getaffinity(0))


@pytest.mark.slow
def test_a_name_that_the_terminal_cannot_show_is_escaped():
    command = [
        sys.executable,
        "-m",
        "launcher",
        "check-data",
        class_folders("data", ("café", "dog"), 1),
    ]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True
    )
    assert rb"caf\xe9" in done.stdout


@pytest.mark.parametrize(
    "command",
    [
        "run vae --dir ftp://127.0.0.1/x",
        "run vae --dir s3://key:secret@bucket/x",
        "run vae --data https://127.0.0.1/x",
        "run vae --set dataset.path=ftp://127.0.0.1/x",
        "run vae --load https://127.0.0.1/weights.npz",
        "eval RUN --predictions s3://bucket/x.csv",
        "report RUN --out s3://bucket/x.html",
        "sample RUN --out ftp://127.0.0.1/x.png",
        "export RUN --format npz --out s3://bucket/x.npz",
        "predict RUN RUN/images/epoch-0001-samples.png --out s3://key:secret@bucket/x",
    ],
)
def test_a_url_that_cannot_be_used_is_refused_and_makes_no_local_folder(command, cli, trained):
    error = cli(*command.replace("RUN", str(trained("vae"))).split(), status=2).err
    assert "URL" in error
    assert "secret" not in error
    assert not list(Path().iterdir())


def test_a_url_that_has_become_a_path_is_refused_and_a_local_name_with_a_colon_is_not(cli):
    with pytest.raises(launcher.InputError, match="URL"):
        launcher.run("vae", dir=Path("s3://bucket/x"))
    cli(*toy("Linear", dir="./s3:/bucket/x"))
    assert "finished" in cli("status", "./s3:/bucket/x").out
    assert "count" in cli("eval", "./s3:/bucket/x").out
