"""A program that uses every name and argument in release 0.2.0's page on the Python API.

Run it in a folder that holds the unpacked runs.tar.xz and the user's two files.
"""

import csv
import os
import signal
from pathlib import Path

import launcher  # before TensorFlow
import numpy as np
import tensorpack
import user_models

TWO_STEPS = {"trainer": {"batch_size": 4, "steps_per_epoch": 2, "max_epochs": 1}}


def raised(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind as error:
        return error
    raise AssertionError(f"{kind.__name__} was not raised.")


class Interrupted(user_models.Regressor):
    def callbacks(self):
        return [tensorpack.CallbackFactory(trigger=lambda _: os.kill(os.getpid(), signal.SIGTERM))]


def train_and_evaluate():
    rows = launcher.run(
        user_models.KerasClassifier,
        config=TWO_STEPS,
        set=["trainer.max_epochs=2"],
        data="data/classes",
        dir=Path("called"),
        load="runs/keras",
        trainer="simple",
        gpus=[],
        fake=False,
        dry_run=False,
        force=True,
        allow_changes=True,
    )
    assert [(row["epoch_num"], row["global_step"]) for row in rows] == [(1, 2), (2, 4)]
    scores = launcher.evaluate(
        user_models.KerasClassifier,
        config={"trainer": {"eval_batch_size": 4}},
        set=["trainer.num_parallel=0"],
        data="data/classes",
        load="called",
        gpus="",
        predictions="called.csv",
        split="val",
    )
    assert abs(scores["loss"] - min(row["validation_loss"] for row in rows)) < 1e-5
    with open("called.csv") as file:
        assert len(list(csv.DictReader(file))) == scores["count"]

    rows = launcher.run("user_models.py:Regressor", fork="runs/own-model", dir="forked")
    assert [row["tally"] for row in rows] == [10, 36, 78]
    launcher.run(user_models.Layered, config=TWO_STEPS, data="data/classes", dry_run=True)
    assert len(launcher.run(user_models.Binary, config=TWO_STEPS, data="data/classes")) == 1


def load():
    model = launcher.load("runs/keras")
    images = np.zeros((3, 16, 16, 3), np.uint8)
    (name,) = model.inputs
    assert model.class_names == ("across", "down", "slanted")
    for outputs in (model(images), model(**{name: images}), model({name: images})):
        assert outputs["logits"].shape == (3, 3)
    raised(launcher.InputError, model, images + 0.5)

    keys = {"config": {"trainer": {"eval_batch_size": 2}}, "set": ["trainer.num_parallel=0"]}
    generator = launcher.load(user_models.GAN, load="runs/gan", gpus=[], **keys)
    assert generator(np.zeros((5, 3)))["points"].shape == (5, 2)


def fail():
    error = raised(launcher.InputError, launcher.run, "vae", set=["trainer.sed=1"])
    assert "trainer.sed" in str(error)
    error = raised(launcher.Failure, launcher.run, user_models.Regressor, set=["model.bad_step=2"])
    assert not isinstance(error, launcher.InputError)
    raised(launcher.Stopped, launcher.run, Interrupted)
    assert Path("runs/Interrupted/model-4.index").exists()


if __name__ == "__main__":
    train_and_evaluate()
    load()
    fail()
    print("Every name works.")
