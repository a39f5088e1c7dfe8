"""The launcher's own training graph, with none of the launcher around it."""

import contextlib
import tempfile
from pathlib import Path

from launcher.checkpoint.local_store import LocalStore
from launcher.checkpoint.resume_state import ResumeState
from launcher.core import console
from launcher.distributed.hosts import Hosts
from launcher.models import registry


@contextlib.contextmanager
def built_trainer(name, flags, devices=None, fake=True, store=None):
    """Yield the first phase's TrainConfig, and a trainer that has its graph but no session."""
    with (
        console.captured(),
        tempfile.TemporaryDirectory() as folder,
        contextlib.ExitStack() as held,
    ):
        experiment = registry.find(name)
        from launcher.assembly.loading import configure
        from launcher.distributed.devices import choose_devices
        from launcher.engine.dry_run import built_phase
        from launcher.engine.fork import Fork
        from launcher.engine.job import prepare
        from launcher.engine.run import RunRequest, check_run
        from launcher.engine.trainers.choice import choose_trainer

        layers, store, nothing = flags.layers(), store or LocalStore(Path(folder)), ResumeState()
        held.enter_context(store.claim(lock=True))
        config = configure(experiment, layers)
        devices = devices or choose_devices(config.trainer, flags.gpu_ids())
        job = prepare(name, experiment, config, layers, flags.load, nothing, devices, Hosts(), fake)
        choice = choose_trainer(job.settings, devices, 1)
        run = check_run(RunRequest(name, layers), job, choice, nothing, folder, Fork())
        store.begin(run.start)
        with built_phase(run, store, job.plan.phases[0]) as built:
            yield built


@contextlib.contextmanager
def bare_step(name, flags):
    """Yield a function that takes `session.run`'s options and runs one step, and the trainer."""
    with built_trainer(name, flags) as (config, trainer):
        trainer.restore(config, {})
        config.data.reset_state()
        feeds = trainer.input.next_feeds()[0][0]
        feeds |= {trainer.step.step: 0, trainer.step.micro_step: 0}
        yield lambda **options: trainer.sess.run(trainer.train_op, feeds, **options), trainer
