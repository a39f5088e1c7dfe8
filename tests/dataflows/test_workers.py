"""Loading in worker processes."""

import contextlib
import io
import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from launcher import Examples, InputError
from launcher.dataflows.augmentation import Colour, RandomResizedCrop
from launcher.dataflows.datasets.opening import open_dataset
from launcher.dataflows.examples import LABEL
from launcher.dataflows.images import CentreCrop, ImageExamples
from launcher.dataflows.stream import BatchStream
from tests.harness.compare_runs import differences
from tests.support import (
    class_folders,
    picture,
    save_image,
    sets,
    stats,
    tiny_config,
    toy,
    write_config,
)

PROCESSES = ("trainer.worker_processes=true", "trainer.num_parallel=3")


@pytest.fixture
def photos():
    for number, side in enumerate([20, 40, 90, 170, 400] * 4):
        kind = "png" if number % 7 == 0 else "jpg"
        save_image(f"data/{number % 2}x/{number}.{kind}", picture(number, (side, side + 9)))
    shape = (12, 12, 3)
    augmentation = RandomResizedCrop(shape, 0.08, True, Colour(0.4, 0.1))
    return ImageExamples(open_dataset(Path("data"), LABEL).train, CentreCrop(shape), augmentation)


@contextlib.contextmanager
def forked(examples, batch_size, workers, **options):
    stream = BatchStream(examples, batch_size, 5, workers, **options)
    stream.pool = stream.fork_pool(batch_size)
    with contextlib.closing(stream.pool):
        yield stream


def first(stream, count):
    """Give the bytes of `count` batches, which are all held until the last has come."""
    batches = list(itertools.islice(stream, count))
    return [
        [(a.dtype, a.shape, a.tobytes()) for a in batch] + [batch.replaced] for batch in batches
    ]


def children(pid):
    return [
        int(child)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for child in path.read_text().split()
    ]


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.cases(slow=["2-37", "5-16"])
@pytest.mark.parametrize(("workers", "batch_size"), [(1, 5), (2, 37), (5, 16)])
def test_any_number_of_workers_gives_the_same_bits_from_any_position(workers, batch_size, photos):
    with forked(photos, batch_size, workers) as stream:
        assert first(stream, 14) == first(BatchStream(photos, batch_size, 5), 14)
        stream.batch_size, stream.position, stream.places = 4, 1001, np.array([1, 3])
        wanted = BatchStream(photos, 4, 5, position=1001, places=np.array([1, 3]))
        assert first(stream, 3) == first(wanted, 3)


def test_a_view_of_a_batch_stays_as_it_was_while_later_batches_come(photos):
    with forked(photos, 8, 2) as stream:
        batches = iter(stream)
        view = next(batches)[0].reshape(2, 4, -1)[1]
        before = view.copy()
        for _ in itertools.islice(batches, 30):
            assert np.array_equal(view, before)


def test_an_unreadable_image_fails_or_is_replaced_as_without_workers(photos):
    path = Path("data/1x/3.jpg")
    path.write_bytes(bytes(path.stat().st_size))
    with forked(photos, 4, 2, replace_unreadable=True) as stream:
        got = first(stream, 10)
    assert got == first(BatchStream(photos, 4, 5, replace_unreadable=True), 10)
    assert sum(batch[-1] for batch in got) == 2
    good = next(number for number, batch in enumerate(got) if batch[-1])
    with forked(photos, 4, 2) as stream:
        batches = iter(stream)
        assert first(batches, good) == got[:good]
        with pytest.raises(InputError, match="3.jpg"):
            next(batches)


class FromOneFile(Examples):
    """It seeks in a file that it keeps open, and its examples grow after the 32nd."""

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 64

    def order(self, seed):
        return lambda position, count: np.arange(position, position + count) % 64

    def load(self, index, rng):
        self.file.seek(index)
        time.sleep(0.001)
        return (np.full(1 + index // 32, self.file.read(1)[0]),)


def test_workers_have_their_own_file_offsets_and_other_shapes_still_load(capfd):
    Path("rows").write_bytes(bytes(range(64)))
    with io.FileIO("rows") as file, forked(FromOneFile(file), 32, 4) as stream:
        small, large = (batch[0].tolist() for batch in itertools.islice(stream, 2))
    assert small == [[index] for index in range(32)]
    assert large == [[index, index] for index in range(32, 64)]
    assert "trainer.worker_processes=false" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.cases(extended=["segmentation"])
@pytest.mark.parametrize("name", ["resnet", "segmentation"])
def test_a_run_with_phases_is_the_same_under_threads_and_processes(name, cli, stop_after):
    recipe = {
        "phases": [{"epochs": 1}, {"epochs": 1, "batch_size": 12}],
        "precise_batch_norm_steps": 2,
        "prefetch_to_device": True,
    }
    command = ["run", name, "--config", write_config(tiny_config(name, trainer=recipe))]
    command += ["--data", class_folders("data")] if name == "resnet" else []
    cli(*command, "--dir", "threads", *sets("trainer.worker_processes=false"))
    before = children(os.getpid())
    stop_after(3)
    cli(*command, "--dir", "run", *sets(*PROCESSES), status=143)
    assert "could not load" not in cli(*command, "--dir", "run", *sets(*PROCESSES)).err
    assert differences(Path("run"), Path("threads")) == []
    assert children(os.getpid()) == before


@pytest.fixture
def training(spawn):
    process = spawn(*toy("Linear", *PROCESSES, "trainer.max_epochs=100000"))
    process.wait_until(Path("run/stats.json").exists)
    workers = children(process.pid)
    assert len(workers) == 3
    return process, workers


@pytest.mark.cases(slow=["killpg-15-143"])
@pytest.mark.parametrize(
    ("send", "number", "status"),
    [
        (os.kill, signal.SIGKILL, -9),
        (os.killpg, signal.SIGTERM, 143),
        (os.killpg, signal.SIGINT, 130),
    ],
)
def test_no_worker_outlives_the_run(send, number, status, training):
    process, workers = training
    os.kill(workers[0], signal.SIGSTOP if number == signal.SIGKILL else signal.SIGTERM)
    send(process.pid, number)
    assert process.wait() == status, process.output
    deadline = time.monotonic() + 30
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_dead_worker_is_an_error_and_the_run_resumes(training, cli):
    process, workers = training
    os.kill(workers[1], signal.SIGKILL)
    assert process.wait() == 1
    assert "A loader worker has died of SIGKILL" in process.output
    assert not any(map(is_alive, workers))
    epochs = f"trainer.max_epochs={len(stats('run')) + 2}"
    cli(*toy("Linear", epochs))
    cli(*toy("Linear", epochs, dir="undisturbed"))
    assert differences(Path("run"), Path("undisturbed")) == []


@pytest.mark.slow
def test_a_users_examples_stay_in_threads_unless_asked(spawn):
    process = spawn(*toy("Gated", "trainer.num_parallel=3"))
    process.wait_until(Path("waiting").exists)
    assert children(process.pid) == []
