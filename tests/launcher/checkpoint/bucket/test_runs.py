"""Runs in a bucket, through the commands."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import launcher
from launcher.checkpoint.bucket import index
from tests.harness.buckets import SECRET, Fault
from tests.harness.compare_runs import differences
from tests.harness.kills import harass
from tests.support import (
    TOYS,
    contents,
    logged_steps,
    save_image,
    sets,
    stats,
    tiny_config,
    toy,
    unpack_released,
    users_files,
    write_config,
)

LONG = ("trainer.max_epochs=6", "trainer.max_to_keep=2")


def assert_as_undisturbed(folder, cli, *keys, model="Bumpy"):
    cli(*toy(model, *keys, dir="undisturbed"))
    assert differences(Path(folder), Path("undisturbed")) == []


@pytest.mark.slow
def test_a_run_resumes_in_a_bucket_with_the_files_of_a_folder_and_no_others(
    bucket, cli, stop_after
):
    key = "mes expériences/a #1 50%?"
    stop_after(5, 14)
    for status in (143, 143, 0):
        result = cli(*toy("Bumpy", *LONG, dir=bucket.url(key) + "/"), status=status)
    assert "resuming at step 14" in result.err
    assert "launcher-mirror" not in result.err
    assert not list(Path().iterdir())

    run = bucket.as_folder("copy", key)
    assert_as_undisturbed(run, cli, *LONG)
    assert logged_steps(run, "loss") == [4, 8, 12, 16, 20, 24]
    files = bucket.files(key)
    local = {name.removeprefix("undisturbed/") for name in contents("undisturbed")} - {".lock"}
    stamp = re.compile(r"tfevents\.[0-9]+")
    assert sorted(stamp.sub("", name) for name in files) == sorted(
        stamp.sub("", name) for name in local
    )
    assert len(zipfile.ZipFile(run / "images.zip").namelist()) == 6
    assert (run / "log.log").read_text().count("parameters, in s3://") == 3
    used = {part for parts in files.values() for part in parts}
    assert set(bucket.objects()) == used | {f"{key}/launcher-index.json"}
    assert not any(SECRET.encode() in bucket.get(part) for part in used)


@pytest.mark.slow
def test_runs_killed_at_random_on_new_machines_end_bit_identical(tmp_path):
    tally = harass("bucket", 4, 8, tmp_path)  # This seed aims all four at training.
    assert (tally.stops["SIGKILL"], tally.problems) == (2, [])


@pytest.mark.slow
def test_large_files_go_in_parts_and_the_best_copy_costs_no_upload(bucket, cli, monkeypatch):
    monkeypatch.setattr("launcher.checkpoint.bucket.index.PART_BYTES", 40)
    cli(*toy("Linear", dir=bucket.url()))
    files = bucket.files()
    data = files["model-8.data-00000-of-00001"]
    assert len(data) > 2
    assert files["min-validation_loss.data-00000-of-00001"] == data
    cli(*toy("Linear", "trainer.max_epochs=3", dir=bucket.url()))
    assert_as_undisturbed(bucket.as_folder("copy"), cli, "trainer.max_epochs=3", model="Linear")


@pytest.mark.slow
@pytest.mark.parametrize("is_missing", [False, True])
@pytest.mark.parametrize("part", ["data-00000-of-00001", "state.json"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(part, is_missing, bucket, cli):
    cli(*toy("Bumpy", "trainer.max_epochs=3", dir=bucket.url()))
    (key,) = bucket.files()[f"model-12.{part}"]
    if is_missing:
        bucket.delete(key)
    else:
        bucket.put(key, bucket.get(key)[::-1])
    error = cli(*toy("Bumpy", *LONG, dir=bucket.url())).err
    assert "model-12 is damaged" in error
    assert "resuming at step 8" in error
    bucket.put(key, b"so that it can be copied")
    assert_as_undisturbed(bucket.as_folder("copy"), cli, *LONG)


def test_a_run_moves_from_a_disk_to_a_bucket_and_back_and_again(bucket, cli, stop_after):
    stop_after(3, 9, 14, 19)
    cli(*toy("Bumpy", *LONG, dir="first"), status=143)
    mine = users_files("first")
    bucket.copy_in("first")
    bucket.put("run/images/", b"")  # as a web console marks a folder
    assert "stopped" in cli("status", bucket.url()).out
    assert "at step 3" in cli(*toy("Bumpy", *LONG, dir=bucket.url()), status=143).err

    bucket.delete("run/images/")
    before = contents(bucket.copy_out("second"))
    assert json.loads(cli("status", "second", "--json").out)[0]["global_step"] == 9
    assert launcher.evaluate("second/model-8") == launcher.evaluate(bucket.url("run/model-8"))
    cli(*toy("Bumpy", *LONG, dir="second"), "--dry-run")
    assert contents("second") == before
    assert "at step 9" in cli(*toy("Bumpy", *LONG, dir="second"), status=143).err
    assert not Path("second/objects").exists()

    bucket.copy_in("second")  # over what is there
    assert "at step 14" in cli(*toy("Bumpy", *LONG, dir=bucket.url()), status=143).err
    assert "at step 19" in cli(*toy("Bumpy", *LONG, dir=bucket.copy_out("second"))).err
    assert_as_undisturbed("second", cli, *LONG)
    kept = {name.replace("first", "second"): value for name, value in mine.items()}
    del kept["second/.partial-thoughts"]
    assert kept.items() <= contents("second").items()

    error = cli(*toy("Bumpy", *LONG, dir=bucket.copy_out("second")), status=2).err
    assert "holds a run at step 24, and a bucket's copy of step 19" in error


@pytest.mark.slow
def test_a_run_of_the_first_release_opens_in_a_bucket(bucket, cli):
    unpack_released()
    bucket.copy_in("runs/own-model")
    assert launcher.evaluate(bucket.url(), trust_code=True) == launcher.evaluate(
        "runs/own-model", trust_code=True
    )
    for place in (bucket.url(), "runs/own-model"):
        keys = ["--config", "runs/own-model/config.json", "--set", "trainer.max_epochs=4"]
        cli("run", "own_models.py:Regressor", "--dir", place, *keys)
    assert differences(bucket.as_folder("copy"), Path("runs/own-model")) == []


def test_force_keeps_the_old_run_until_the_new_one_has_taken_a_step(bucket, cli):
    cli(*toy("Linear", "trainer.max_epochs=3", dir=bucket.url()))
    before = bucket.files()
    cli(*toy("Linear", "model.bad_step=1", dir=bucket.url()), "--force", status=1)
    assert bucket.files() == before
    cli(*toy("Linear", "trainer.seed=1", dir=bucket.url()), "--force")
    assert "model-12.index" not in bucket.files()
    assert_as_undisturbed(bucket.as_folder("copy"), cli, "trainer.seed=1", model="Linear")


@pytest.mark.slow
def test_a_url_goes_wherever_a_run_does(bucket, s3, cli, trained):
    url = bucket.url("runs/vqvae")
    cli("run", "vqvae", "--config", write_config(tiny_config("vqvae")), "--dir", url)
    assert cli("eval", url, "--json").out == cli("eval", trained("vqvae"), "--json").out
    assert (
        f"weights: {url}/min-"
        in cli("eval", "vqvae", "--load", url, *sets("dataset.limit_val=4")).err
    )
    cli("predict", f"{url}/model-10.index", save_image("photo.png"))
    cli("export", url, "--format", "npz", "--out", "weights.npz")
    bucket.put("zoo/weights.npz", Path("weights.npz").read_bytes())
    assert launcher.load(bucket.url("zoo/weights.npz")).inputs == launcher.load(url).inputs

    config = write_config(tiny_config("pixelcnn", lambda _: url))
    cli("run", "pixelcnn", "--config", config, "--dir", bucket.url("runs/prior"))
    prior = bucket.as_folder("prior", "runs/prior")
    assert differences(prior, trained("pixelcnn")) == []
    assert (
        json.loads((prior / "config.json").read_text())["trainer"]["vqvae_checkpoint_path"] == url
    )
    cli("sample", bucket.url("runs/prior"), "--count", "1")

    s3.requests.clear()
    records = json.loads(cli("status", f"s3://{bucket.name}", "--json").out)
    assert [(r["run"], r["state"]) for r in records] == [
        (bucket.url("runs/prior"), "finished"),
        (url, "finished"),
    ]
    cli("report", bucket.url("runs"))
    assert Path("report.html").read_text().count('<img alt="" src="data:image/png') == 3
    assert {request.method for request in s3.requests} == {"GET"}
    assert not [request for request in s3.requests if "data-0" in request.key]
    assert "does not exist" in cli("eval", bucket.url("runs/none"), status=2).err
    assert "holds no runs" in cli("status", bucket.url("zoo"), status=2).err


def test_a_teacher_and_load_come_from_a_bucket(bucket, cli):
    cli(*toy("Linear", dir="teacher"))
    bucket.copy_in("teacher")
    for student, source in (("near", "teacher"), ("far", bucket.url())):
        teacher = f"trainer.distillation.teacher={source}"
        cli(*toy("Linear", teacher, dir=student), "--load", f"{source}/model-4")
    assert differences(Path("near"), Path("far")) == []


def test_a_reader_follows_a_live_run_that_drops_what_it_was_about_to_read(bucket, s3, cli):
    cli(*toy("Linear", dir=bucket.url()))
    cli(*toy("Linear", "trainer.max_epochs=4", dir="later"))

    def move_on(request):
        if "data-0" in request.key:
            s3.interfere = lambda _: None
            for key in bucket.objects():
                bucket.delete(key)
            bucket.copy_in("later")

    s3.interfere = move_on
    assert launcher.evaluate(bucket.url())["loss"] == min(stats("later", "validation_loss"))


def test_a_sweep_keeps_its_trials_and_its_ranking_in_a_bucket(bucket, cli):
    command = ["sweep", f"{TOYS}:Linear", "--grid", "model.gain=1", "--dir", bucket.url("sweep")]
    (row,) = json.loads(cli(*command, "--json").out)
    assert (
        row["mean"] == json.loads(cli("status", bucket.url("sweep"), "--json").out)[0]["best_value"]
    )
    assert b"validation_loss" in bucket.get("sweep/ranking.csv")
    assert "0 to run" in cli(*command).err
    assert not list(Path().iterdir())


def test_a_submitted_job_forces_only_its_first_start(bucket, s3, cli, monkeypatch):
    script = cli("submit", *toy("Linear", dir=bucket.url())[1:], "--force", "--print").out
    Path("srun").write_text('#!/bin/sh\necho "$@"')
    Path("srun").chmod(0o755)

    def forces(job):
        env = os.environ | {"SLURM_JOB_ID": job, "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
        done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, check=True)
        return b"--force" in done.stdout

    assert forces("8")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    cli(*toy("Linear", dir=bucket.url()))
    assert (forces("77"), forces("8")) == (False, True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    s3.interfere = lambda _: Fault(403)
    assert not forces("77")


def ignore_conditions(request):
    for name in ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"):
        request.environ.pop(name, None)


@pytest.mark.cases(slow=["<lambda>-rights to", "ignore_conditions-conditional writes"])
@pytest.mark.parametrize(
    ("interfere", "shown"),
    [
        (lambda _: Fault(404, code="NoSuchBucket"), "there is no bucket"),
        (lambda _: Fault(403, code="AccessDenied"), "refuses (403 AccessDenied). Check AWS_"),
        (lambda r: Fault(403, code="AccessDenied") if r.method == "PUT" else None, "rights to"),
        (lambda r: Fault(501) if r.method == "PUT" else None, "conditional writes"),
        (ignore_conditions, "conditional writes"),
        (lambda request: request.environ.pop("HTTP_IF_MATCH", 0) and None, "conditional writes"),
    ],
)
def test_a_store_that_will_not_do_is_named_before_the_first_step(interfere, shown, bucket, s3, cli):
    s3.interfere = interfere
    error = cli(*toy("Linear", dir=bucket.url()), status=2).err
    assert shown in error
    assert len(error.splitlines()) == 1
    assert "dummy" not in error


def test_other_objects_a_missing_extra_and_a_silent_endpoint_are_named(bucket, cli, monkeypatch):
    bucket.put("run/notes.txt", b"mine")
    assert "neither empty nor a run" in cli(*toy("Linear", dir=bucket.url()), status=2).err
    cli(*toy("Linear", dir=bucket.url("ru")), "--dry-run")
    assert bucket.objects() == ["run/notes.txt"]
    assert "there is no bucket none" in cli("status", "s3://none/run", status=2).err
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    monkeypatch.setenv("LAUNCHER_OUTAGE_SECONDS", "0.4")
    assert "AWS_ENDPOINT_URL" in cli("status", bucket.url(), status=1).err
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "tensorpack-launcher[cloud]" in cli("status", bucket.url(), status=2).err


@pytest.mark.parametrize("name", ["../outside", "/etc/outside"])
def test_an_index_that_names_a_file_outside_the_run_is_refused(name, bucket, cli):
    content = index.Index({name: index.Entry("objects/x", 1)}).serialise()
    bucket.put("run/launcher-index.json", content)
    assert "outside the run" in cli("eval", bucket.url(), status=2).err
    bucket.put("run/launcher-index.json", content.replace(b"outside", b"outsidf"))
    assert "checksum is wrong" in cli("eval", bucket.url(), status=2).err
