"""The manual's commands run, and what it quotes of the code is true. `make docs` checks links."""

import json
import re
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest

from scripts import reference
from tests.harness import box_layouts, object_layouts
from tests.support import ROOT, class_folders, picture, save_image, sets, stats

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("start/*")), *sorted(DOCS.glob("tasks/*"))]
SMALL_RUN = ("trainer.max_epochs=1", "trainer.steps_per_epoch=2", "trainer.batch_size=4")
SMALL_RUN += ("dataset.limit_train=16", "dataset.limit_val=8", "trainer.num_examples_to_generate=2")
SETUP = re.compile(r"make |pip install |python3 -m venv ")  # CI itself runs such lines.


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def masks(root, are_instances):
    for seed, split in enumerate(["train"] * 4 + ["val"] * 2):
        mask = np.zeros((32, 32), np.uint8)
        for number in range(1, 2 + seed % 3):
            mask[8 * number : 8 * number + 6, seed : seed + 9] = number if are_instances else 1
        save_image(root / split / f"images/{seed}.jpg", picture(seed, (32, 32)))
        save_image(root / split / f"masks/{seed}.png", mask)


def write_data():
    """Write a few examples in each layout that the pages show."""
    class_folders("pets", count=10, splits=[""])
    class_folders("ilsvrc12", classes=("n01440764", "n01443537"), count=2)
    masks(Path("streets"), are_instances=False)
    masks(Path("nuclei"), are_instances=True)
    box_layouts.yolo(Path("cells"), box_layouts.photos())
    object_layouts.coco(Path("facades"), box_layouts.photos())
    object_layouts.coco(Path("bees"), box_layouts.photos(), with_keypoints=True)
    save_image("new/photo.jpg", picture(size=(40, 56)))
    images, labels = np.stack([picture(n, (28, 28), 1) for n in range(24)]), np.arange(24) % 2
    np.savez(
        "clothes.npz", x_train=images[8:], y_train=labels[8:], x_test=images[:8], y_test=labels[:8]
    )
    Path("configs").symlink_to(ROOT / "configs")


def smaller(line):
    """Return the flags that make a command take seconds, and download no data set."""
    if line.startswith("run"):
        flags = sets(*SMALL_RUN)
        flags += ["--data=clothes.npz"] if "fashion-mnist" in line else []
        is_large = "resnet-imagenet" in line or line.startswith("run classifier --load")
        return flags + (sets("model.image_shape=[32, 32]") if is_large else [])
    if line.startswith("sample") and "diffusion" in line:
        return ["--steps=2"]
    if "--int8" in line:
        return ["--int8-tolerance=1"]  # Two steps on noise give a score of chance.
    return sets("model.image_shape=[96, 128]") if "detr" in line else []


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.stem
)
def test_every_command_of_the_readme_start_and_tasks_runs(page, cli, stop_after, request):
    lines = "".join(blocks(page, "sh")).splitlines()
    if any("hf:" in line for line in lines):
        request.getfixturevalue("public_data")  # which stands for leave to download
    write_data()
    for number, line in enumerate(lines):
        if written := re.fullmatch(r"echo '(.*)' > (\S+)", line):
            Path(written[2]).write_text(written[1])
        elif not SETUP.match(line) and not line.endswith("doctor"):  # test_doctor.py runs that
            assert line.startswith("python -m launcher ")
            arguments = line.removeprefix("python -m launcher ")
            command = shlex.split(arguments) + smaller(arguments)
            is_typed_again = line in lines[number + 1 :]
            stop_after(*[1] * is_typed_again)
            said = cli(*command, status=128 + signal.SIGTERM if is_typed_again else 0).err
            assert ("resuming at step 1," in said) == (line in lines[:number])
            for output in re.findall(r"--(?:out|sheet|predictions|dir) (\S+)", line):
                assert Path(output).exists()
    for promised in re.findall(r"`(\w+/\w+\.(?:csv|npz))`", page.read_text()):
        assert Path(promised).exists()


def test_the_custom_data_example_learns_to_add(cli):
    (source,) = blocks(DOCS / "extend/custom-data.md", "python")
    Path("adder.py").write_text(source)
    cli("run", "adder.py:Adder")
    assert stats("runs/Adder", "validation_loss")[-1] < 0.01  # Guessing 0 has a loss of 2.


def test_the_guides_configs_are_valid(cli):
    for page in ("recipes.md", "search.md"):
        (source,) = blocks(DOCS / "guides" / page, "yaml")
        Path("config.yaml").write_text(source)
        cli("config", "resnet", "--config=config.yaml")
    table = re.findall(r"(?m)^\|.*", (DOCS / "guides/recipes.md").read_text())
    assignments = re.findall(r"`(\w+\.[\w.]+=[^`]+)`", "\n".join(table))
    config = json.loads(cli("config", "classifier", "--json", *sets(*assignments)).out)
    assert config["trainer"]["early_stopping"]["patience"] == 5


def test_troubleshooting_quotes_messages_that_exist():
    folders = ("launcher", "models", "dataflows", "callbacks")
    source = "".join(path.read_text() for name in folders for path in (ROOT / name).rglob("*.py"))
    quoted = re.findall(r"(?m)^\| `(.*?)`", (DOCS / "guides/troubleshooting.md").read_text())
    assert quoted
    assert [words for words in quoted if words not in source] == []


def test_the_generated_reference_is_what_the_code_says():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run: python -m scripts.reference"


def test_the_manual_has_at_most_16000_words_outside_the_reference():
    pages = {*ROOT.glob("*.md"), *DOCS.glob("*/*.md")} - {*DOCS.glob("reference/*")}
    assert sum(len(page.read_text().split()) for page in pages) <= 16_000
