"""Stop `predict` and an adaptive sweep at seeded random moments, half of them with SIGKILL, and
compare what each writes with an undisturbed command's.
"""

import contextlib
import json
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.harness.compare_runs import sweep_differences
from tests.harness.forked import Forked
from tests.harness.kills import Tally
from tests.support import TOYS, contents, picture, save_image, sets, tiny_config

_LATEST = 0.6  # of the undisturbed command's time, by which a signal is sent


class Command(NamedTuple):
    arguments: Callable[[Path], list]  # up to the flag for its output; may write into the folder
    differences: Callable[[Path, Path], list[str]]
    weight: int = 2  # its share of the stops


def _predict(folder: Path) -> list:
    """Enough images for several of the saves that come every 2 s."""
    config, run = folder / "config.json", folder / "vqvae"
    config.write_text(json.dumps(tiny_config("vqvae")))
    training = Forked(["run", "vqvae", "--config", config, "--dir", run], folder / "output")
    assert training.wait() == 0, training.output
    for number in range(4000):
        save_image(folder / f"images/{number}.bmp", picture(number))
    return ["predict", run, folder / "images", "--out"]


def _file_differences(first: Path, second: Path) -> list[str]:
    ours, theirs = (
        {Path(path).relative_to(root): content for path, content in contents(root).items()}
        for root in (first, second)
    )
    return [str(name) for name in ours | theirs if ours.get(name) != theirs.get(name)]


ADAPTIVE_SEARCH = (
    "--random=model.learning_rate=loguniform(1e-4,0.3)",
    "--random=model.pull=uniform(0,1)",
    *("--trials=12", "--sampler=tpe", "--halving=2", "--parallel=2"),
    *sets("trainer.max_epochs=4", "trainer.steps_per_epoch=50"),
    *sets("trainer.checkpoint_every_steps=20"),
)


def _sweep(_: Path) -> list:
    return ["sweep", f"{TOYS}:Linear", *ADAPTIVE_SEARCH, "--dir"]


COMMANDS = {
    "predict": Command(_predict, _file_differences),
    "sweep": Command(_sweep, sweep_differences),
}


def harass_command(name: str, stops: int, seed: int, folder: Path) -> Tally:
    """Stop a command until `stops` signals have each met it unfinished."""
    rng, tally, command = random.Random(f"{seed} {name}"), Tally(), COMMANDS[name]
    arguments = command.arguments(folder)

    def start(out: str) -> Forked:
        return Forked([*arguments, folder / out], folder / "output")

    started, process = time.monotonic(), start("undisturbed")
    assert process.wait() == 0, process.output
    seconds = time.monotonic() - started
    while tally.stops.total() < stops:
        out, status = f"out-{tally.runs}", None
        while status != 0:
            process, number = start(out), None
            if tally.stops.total() < stops:
                deadline = time.monotonic() + rng.uniform(0, _LATEST * seconds)
                while time.monotonic() < deadline and process.poll() is None:
                    time.sleep(0.01)
                number = tally.next_signal(rng)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
            if status := process.wait():
                assert number and status in (-number, 128 + number), process.output
                tally.stops[number.name] += 1
        found = command.differences(folder / "undisturbed", folder / out)
        tally.problems += [f"{out}: {difference}" for difference in found]
        tally.runs += 1
        assert tally.runs <= 2 * stops, "The signals do not stop the command."
    return tally
