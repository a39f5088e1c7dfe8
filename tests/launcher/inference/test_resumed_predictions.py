"""`predict` and `sample` go on after a kill, and end with the same bytes."""

import csv
import io
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import launcher
from launcher.core.files import stream_json, to_json
from launcher.inference import journal
from tests.support import sets

PROGRESS = Path("out", journal.FOLDER)


def photos(count, folder="photos", sides=(20, 28)):
    Path(folder).mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8))
        side = sides[number // 5 % len(sides)]
        coarse.resize((side + 6, side)).save(f"{folder}/{number:05d}.bmp")
    return folder


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_json_that_is_streamed_is_the_same_text():
    value = {"a": [1, {"b": "x\ny"}], "none": [], "rows": [{"c": [1.5, None]}, {}], "d": {}}
    stream_json(value | {"none": iter([]), "rows": iter(value["rows"])}, file := io.BytesIO())
    assert file.getvalue() == to_json(value)


@pytest.mark.cases(slow=["pose-flags5"])
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("resnet", []),
        ("resnet", ["--features"]),
        ("vqvae", []),
        ("hovernet", []),
        ("instances", []),
        ("pose", ["--format", "coco"]),
    ],
)
def test_stopped_predictions_end_with_the_same_bytes(cli, trained, stop_at_part, name, flags):
    command = ["predict", trained(name), photos(30), *flags, "--out"]
    cli(*command, "whole")
    for part in (1, 2):
        stop_at_part(part)
        cli(*command, "out", status=128 + signal.SIGTERM)
    assert "Resuming" in cli(*command, "out").err
    assert contents("out") == contents("whole") and not PROGRESS.exists()


@pytest.mark.parametrize("out", ["out", "out/samples.npz", "out/samples.png"])
def test_stopped_samples_end_with_the_same_bytes_on_any_devices(cli, trained, stop_at_part, out):
    command = ["sample", trained("pixelcnn" if "npz" in out else "vae"), "--count", 100, "--out"]
    cli(*command, out.replace("out", "whole"))
    stop_at_part(1)
    cli(*command, out, status=128 + signal.SIGTERM)
    assert "a flag has changed" in cli(*command, out, "--seed", 1, status=2).err
    assert "Resuming" in cli(*command, out).err
    assert contents("out") == contents("whole")


@pytest.mark.slow
def test_each_device_samples_and_predicts_its_share(cli, spawn, trained):
    for command in (
        ["sample", trained("pixelcnn"), "--count", 70],
        ["predict", trained("detection"), photos(20)],
    ):
        cli(*command, "--out", f"{command[0]}-one")
        process = spawn(*command, "--out", f"{command[0]}-two", *sets("trainer.cpu_towers=2"))
        assert process.wait() == 0, process.output
        one, two = (contents(f"{command[0]}-{count}") for count in ("one", "two"))
        assert one.keys() == two.keys()
        assert all(one[name] == two[name] for name in one if name.endswith(".png"))


@pytest.mark.slow
def test_ten_thousand_images_killed_five_times_equal_an_undisturbed_prediction(cli, spawn, trained):
    command = ["predict", trained("vqvae"), photos(10_000), "--out"]
    cli(*command, "whole")
    for kill in range(1, 6):
        process = spawn(*command, "out")
        process.wait_until(Path(f"out/{kill * 1600:05d}-reconstruction.png").exists)
        os.kill(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    assert "Resuming" in cli(*command, "out").err
    assert contents("out") == contents("whole")


def test_a_changed_model_config_or_input_is_refused_and_nothing_is_lost(cli, trained, stop_at_part):
    run = shutil.copytree(trained("resnet"), "run")
    command = ["predict", run, photos(30), "--out", "out"]
    stop_at_part(1)
    cli(*command, status=128 + signal.SIGTERM)
    before, first = contents("out"), Path("photos/00000.bmp")
    original = first.read_bytes()

    def refused(*changed):
        message = cli(*changed, status=2).err
        assert contents("out") == before and f"delete {PROGRESS}" in message
        return message

    assert "the model has changed" in refused("predict", trained("classifier/probe"), *command[2:])
    assert "the config has changed" in refused(*command, *sets("trainer.eval_batch_size=3"))
    assert "the input has changed" in refused(*command[:3], first, *command[3:])
    first.write_bytes(original[:-9] + bytes(9))
    assert f"{first} has changed" in refused(*command)
    first.write_bytes(original)  # as a new machine's copy is: the same bytes, written later
    assert "Resuming" in cli(*command).err


@pytest.mark.parametrize("lost", ["00000001.npz", "job.json", "../00009-reconstruction.png"])
def test_damaged_progress_and_deleted_results_are_made_again(cli, trained, stop_at_part, lost):
    command = ["predict", trained("vqvae"), photos(30), "--out"]
    cli(*command, "whole")
    stop_at_part(2)
    cli(*command, "out", status=128 + signal.SIGTERM)
    path = PROGRESS / lost
    path.unlink() if "png" in lost else path.write_bytes(path.read_bytes()[:-30])
    cli(*command, "out")
    assert contents("out") == contents("whole")


def test_a_resume_leaves_a_file_alone_that_a_user_has_put_there_since(cli, trained, stop_at_part):
    command = ["predict", trained("vqvae"), photos(30), "--out", "out"]
    stop_at_part(0)
    cli(*command, status=128 + signal.SIGTERM)
    for path in map(Path, ("out/codes.npz", "out/00029-reconstruction.png")):
        path.write_bytes(b"a user's")
        assert f"{path}: is not an earlier output" in cli(*command, status=2).err
        assert path.read_bytes() == b"a user's"
        path.unlink()
    assert "Resuming" in cli(*command).err


def test_a_data_set_inside_a_buckets_inputs_resumes_without_the_training_data(
    cli, trained, bucket, stop_at_part
):
    bucket.copy_in(photos(20), "photos")
    command = ["predict", trained("detection"), bucket.url("photos"), "--format", "coco"]
    command += ["--out", bucket.url("photos/labelled"), *sets("dataset.path=s3://gone/data")]
    stop_at_part(1)
    cli(*command, status=128 + signal.SIGTERM)
    bucket.delete(f"photos/labelled/{journal.FOLDER}/00000001.npz")
    assert "Resuming" in cli(*command).err
    cli(*command)
    assert len(bucket.objects("photos/labelled")) == 21
    bucket.put(key := "photos/labelled/annotations/instances_default.json", b"corrected")
    assert "not an earlier output" in cli(*command, status=2).err
    assert bucket.get(key) == b"corrected"


def test_an_image_of_other_bands_is_one_more_bad_file(cli, trained):
    tifffile.imwrite(
        f"{photos(3)}/odd.tif", np.zeros((5, 20, 20), np.uint8), photometric="minisblack"
    )
    message = cli("predict", trained("resnet"), "photos", "--out", "out", status=1).err
    assert "photos/odd.tif: An image has 5 bands" in message
    assert len(Path("out/predictions.csv").read_text().splitlines()) == 4


def test_an_array_of_any_type_stands_for_the_same_pixels(trained):
    dark = np.random.default_rng(0).integers(0, 30, (20, 20, 3), np.uint8)
    opaque = np.dstack([dark, np.full((20, 20), 255, np.uint8)])
    same = (dark, dark.astype(np.float32), dark.astype(int), opaque, Image.fromarray(dark))
    first, *others = launcher.predict(
        trained("resnet"), iter(same), set=["trainer.eval_batch_size=1"]
    )
    assert (
        all(np.array_equal(first["logits"], each["logits"]) for each in others) and len(others) == 4
    )
    with pytest.raises(launcher.InputError, match="without normalising"):
        launcher.predict(trained("resnet"), dark / 10 - 1)


def test_results_inside_the_input_folder_are_no_inputs(cli, trained, stop_at_part):
    command = ["predict", trained("vqvae"), photos(30), "--out", "photos/out"]
    stop_at_part(1)
    cli(*command, status=128 + signal.SIGTERM)
    cli(*command)
    assert len(np.load("photos/out/codes.npz")["files"]) == 30


def test_bad_files_are_listed_at_the_end_and_the_rest_are_done(cli, trained, stop_at_part):
    command, bad = (
        ["predict", trained("resnet"), photos(30), "--out", "out"],
        [3, *range(8, 16), 29],
    )
    for number in bad:
        Path(f"photos/{number:05d}.bmp").write_bytes(b"no image")
    stop_at_part(1)
    cli(*command, status=128 + signal.SIGTERM)
    message = cli(*command, status=1).err
    assert "10 of 30 inputs could not be read" in message
    assert all(f"photos/{number:05d}.bmp: cannot be read" in message for number in bad)
    with Path("out/predictions.csv").open() as file:
        done = [int(Path(row["file"]).stem) for row in csv.DictReader(file)]
    assert done == sorted(set(range(30)) - set(bad))


def test_a_bucket_takes_inputs_and_results_and_another_machine_goes_on(
    cli, trained, bucket, stop_at_part, monkeypatch, tmp_path
):
    bucket.copy_in(photos(20), "photos")
    command = ["predict", trained("detection"), bucket.url("photos"), "--out"]
    cli(*command, "whole")
    stop_at_part(1)
    cli(*command, bucket.url("out"), status=128 + signal.SIGTERM)
    monkeypatch.setenv("LAUNCHER_CACHE", str(tmp_path / "other-machine"))
    assert "Resuming" in cli(*command, bucket.url("out")).err
    assert contents(bucket.copy_out(Path("out"), "out")) == contents("whole")
    assert json.loads(Path("out/coco-results.json").read_text())[0]["file_name"].startswith("s3://")

    cli(*command, bucket.url("out"))
    bucket.put("out/00003-overlay.png", b"a user's")
    assert "not an earlier output" in cli(*command, bucket.url("out"), status=2).err
    assert bucket.get("out/00003-overlay.png") == b"a user's"
    for _ in range(2):
        cli("sample", trained("vae"), "--count", 3, "--out", bucket.url("samples.npz"))
    assert len(np.load(io.BytesIO(bucket.get("samples.npz")))["images"]) == 3


def test_python_gives_for_paths_and_arrays_what_the_command_writes(cli, trained):
    files = sorted(Path(photos(7)).iterdir())
    arrays = [np.asarray(Image.open(file)) for file in files]
    for name in ("resnet", "hovernet", "instances"):
        launcher.predict(trained(name), "photos", out=name, set=["trainer.eval_batch_size=1"])
    first = launcher.predict(trained("resnet"), files[0])[0]
    assert f"{first['file']},{first['top1']}," in Path("resnet/predictions.csv").read_text()
    for file, found in zip(files, launcher.predict(trained("hovernet"), [*files[:3], *arrays[3:]])):
        assert np.array_equal(found["mask"], Image.open(f"hovernet/{file.stem}-mask.png"))

    found = launcher.predict(trained("instances"), arrays[6], set=["model.score_threshold=0"])[0]
    written = json.loads(Path("instances/coco-results.json").read_text())
    corners = [each["bbox"][:2] for each in written if each["file_name"] == str(files[6])]
    assert corners and found["boxes"][:, :2] == pytest.approx(np.array(corners), abs=1e-3)
    assert found["masks"].shape == (len(corners), 28, 34)
    with pytest.raises(launcher.InputError, match="input 0: is float64 of shape"):
        launcher.predict(trained("resnet"), np.zeros(5))


def test_python_exports_what_the_command_does(trained):
    path = launcher.export(trained("resnet"), "weights.npz", format="npz")
    image = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    own, exported = (launcher.predict(each, image)[0] for each in (trained("resnet"), path))
    assert np.array_equal(own["probabilities"], exported["probabilities"])
    with pytest.raises(launcher.InputError, match="Did you mean onnx"):
        launcher.export(trained("resnet"), "model.onnx", format="onxx")
