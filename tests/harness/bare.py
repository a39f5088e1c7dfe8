"""The launcher's own training graph, with none of the launcher around it."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from unittest import mock

from launcher.checkpoint.records import CheckpointState
from launcher.checkpoint.store import LocalStore
from launcher.core import console
from launcher.models import registry


@contextlib.contextmanager
def built_trainer(name, flags, devices=None, fake=True, store=None):
    """Yield the first phase's TrainConfig, and a trainer that has its graph but no session."""
    with (
        console.captured(),
        tempfile.TemporaryDirectory() as folder,
        contextlib.ExitStack() as held,
    ):
        registry.find(name)
        from launcher.engine import open_run, train

        store = store or LocalStore(Path(folder))
        held.enter_context(store.claim(lock=True))
        if devices:
            held.enter_context(mock.patch.object(open_run, "choose_devices", return_value=devices))
        run = open_run.open_run(name, dataclasses.replace(flags, fake=fake), store, held)
        store.begin(run.launch)
        with train.built_trainer(run, run.plan.phases[0]) as built:
            yield built


@contextlib.contextmanager
def bare_step(name, flags):
    """Yield a function that takes `session.run`'s options and runs one step, and the trainer."""
    with built_trainer(name, flags) as (config, trainer):
        trainer.restore(config, CheckpointState())
        config.data.reset_state()
        feeds = trainer.input.next_feeds()[0][0]
        feeds |= {trainer.step.step: 0, trainer.step.micro_step: 0}
        yield lambda **options: trainer.sess.run(trainer.train_op, feeds, **options), trainer
