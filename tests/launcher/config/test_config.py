import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import InputError
from launcher.assembly.loading import configure
from launcher.assembly.request import Request
from launcher.cli.config import commented_yaml
from launcher.config.trainer import TrainerSettings
from launcher.models import registry
from tests.support import ROOT, unpack_released

CLEAN_JSON = """{
  "model": {"learning_rate": 0.0001, "use_ema": false},
  "trainer": {"max_epochs": 10, "seed": 10}
}
"""
CLEAN_YAML = (
    "model:\n  learning_rate: 0.0001\n  use_ema: false\ntrainer:\n  max_epochs: 10\n  seed: 10\n"
)


def read(content, name="x.yaml", set=(), experiment="vqvae"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(
        content if isinstance(content, bytes) else content.encode(errors="surrogatepass")
    )
    return configure(registry.find(experiment), Request(name, set).layers)


def refusal(*arguments, **options):
    with pytest.raises(InputError) as caught:
        read(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.json", CLEAN_JSON.encode("utf-8-sig")),
        ("x.json", CLEAN_JSON.encode("utf-16")),
        ("x.yaml", CLEAN_YAML.encode("utf-16-be")),
        ("x.YML", CLEAN_YAML.replace("\n", "\r\n")),
        ("x.JSON", CLEAN_JSON.replace("  ", "\t")),
        ("x.txt", CLEAN_JSON),
        (
            "x.json",
            "// a title\n"
            + CLEAN_JSON.replace("10}", '10, /* "a": */ }, # done').replace("0.0001", "1E-4"),
        ),
        (
            "x.json",
            CLEAN_JSON.replace("10", '"10"')
            .replace("false", '"False"')
            .replace("0.0001", '"1e-4"'),
        ),
        ("x.json", CLEAN_JSON.replace("10", "10.0").replace("{\n", '{"dataset": null,')),
        (
            "x.yaml",
            CLEAN_YAML.replace("0.0001", "1e-4")
            .replace("false", "no")
            .replace("seed: 10", "seed:\t010 \t# ten"),
        ),
        (
            "x.yaml",
            "---\ndataset:\n"
            + CLEAN_YAML.replace("max_epochs: 10", "max_epochs: 1e1\n  num_gpus: ~"),
        ),
        (
            "x.yaml",
            "x-base: &base {max_epochs: &ten 10, seed: 3}\n"
            + CLEAN_YAML.replace("max_epochs: 10\n  seed: 10", "<<: *base\n  seed: *ten"),
        ),
    ],
)
def test_a_config_as_people_save_it_equals_the_clean_one(name, content):
    config = read(content, name)
    assert config == read(CLEAN_JSON, "clean.json")
    assert (config.model.learning_rate, config.model.use_ema, config.trainer.seed) == (
        1e-4,
        False,
        10,
    )


@pytest.mark.parametrize("text", ["no", "010", "1e3", "1.10", "2024-01-02", "12:30"])
def test_a_name_stays_text(text):
    assert read(f"dataset:\n  name: {text}").dataset.name == text
    assert read("", set=[f"dataset.path={text}"]).dataset.path == Path(text).absolute()


def test_the_command_line_beats_the_file_which_beats_the_defaults():
    config = read(
        "dataset: {name: mnist}\ntrainer: {seed: 1, max_epochs: 7}",
        set=["trainer.seed=2", "dataset.path=[1] a#b"],
    )
    assert (config.trainer.seed, config.trainer.max_epochs, config.trainer.batch_size) == (2, 7, 32)
    assert (config.dataset.name, config.dataset.path.name) == (None, "[1] a#b")


def test_a_path_is_relative_to_its_file_and_may_start_at_home():
    assert read("dataset: {path: data}", "sub/x.yaml").dataset.path == Path("sub/data").absolute()
    assert read("dataset: {path: ~/data}").dataset.path == Path.home() / "data"
    assert (
        read('{"dataset": {"path": "a//b,]"}}', "x.json").dataset.path == Path("a/b,]").absolute()
    )


def test_set_reaches_into_a_list_of_phases():
    config = read(
        "trainer: {phases: [{epochs: 5}, {epochs: 6}]}", set=["trainer.phases.1.epochs=2"]
    )
    assert [phase.epochs for phase in config.trainer.phases] == [5, 2]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "x.json",
            '{"trainer": {\n"seed": 1,\n"seed": 2}}',
            "x.json, line 3: the key seed is given twice",
        ),
        (
            "x.yaml",
            "trainer: {}\nmodel:\ntrainer:",
            "x.yaml, line 3: the key trainer is given twice",
        ),
        ("x.json", '{"trainer": {\n"seed": 1\n"max_epochs": 2}}', "x.json, line 3"),
        ("x.yaml", "trainer:\n  seed: 1\n max_epochs: 2", "x.yaml, line 3"),
        ("x.yaml", "trainer: !!python/object/apply:os.system [touch executed]", "not supported"),
        ("x.json", "[1]", "sections"),
        ("x.yaml", b"\x89PNG\0\0\0\x81", "not a text file"),
        ("x.yaml", "trainer: {max_epoch: 3}", "Did you mean trainer.max_epochs?"),
        ("x.yaml", "model: {batch_size: 3}", "Did you mean trainer.batch_size?"),
        ("x.yaml", "trainer: {schedule: {warmups: 3}}", "Did you mean trainer.schedule.warmup?"),
        (
            "x.yaml",
            "trainer: {batch_size: true}",
            "trainer.batch_size (x.yaml, line 1): should be a number",
        ),
        ("x.yaml", "trainer: {batch_size: 2.5}", "trainer.batch_size"),
        ("x.yaml", "model:\n  learning_rate: 0,001", "but is '0,001'"),
        ("x.json", '{"model": {"learning_rate": NaN}}', "finite"),
        (
            "x.yaml",
            "trainer: {seed: null}",
            "trainer.seed: should be a valid integer, but is null.",
        ),
        ("x.yaml", "trainer: {phases: [{}]}", "trainer.phases.0.epochs: is missing."),
        ("x.yaml", "trainer: {profile_steps: [1]}", "profile_steps (x.yaml, line 1): has too few"),
        ("x.yaml", "trainer: {phases: 3}", "trainer.phases (x.yaml, line 1): should be a list"),
        ("x.yaml", "trainer: {schedule: {type: linear}}", "trainer.schedule: type linear needs"),
    ],
)
def test_a_mistake_is_named_with_its_line_or_key(name, content, expected):
    assert expected in refusal(content, name)
    assert not Path("executed").exists()


def test_all_mistakes_are_reported_together():
    message = refusal("model:\n  decay: 2\n  colour: red\ntrainer:\n  seed: x")
    assert re.findall(r"line (\d)", message) == ["2", "3", "5"]


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "epochs", "0", "points"]), inner)
    ),
    max_leaves=6,
)
KEYS = st.sampled_from(
    [
        "path",
        "name",
        "phases",
        "schedule",
        "schedules",
        "freeze",
        "image_shape",
        "seed",
        "profile_steps",
    ]
)
TREES = st.dictionaries(
    st.sampled_from(["dataset", "model", "trainer"]), JUNK | st.dictionaries(KEYS, JUNK, max_size=3)
)
PIECES = st.lists(
    st.sampled_from(
        [*"{}[]:,\"'\\\n\t #&*!-?|>%a1", "trainer", "<<", "/*", "*/", "null", "\\u", "\0"]
    ),
    max_size=14,
)


@given(
    TREES.map(json.dumps) | PIECES.map("".join) | st.binary(max_size=20),
    st.sampled_from(["x.json", "x.yaml"]),
)
def test_any_file_gives_a_config_or_an_error_that_names_the_file_or_the_key(content, name):
    try:
        config = read(content, name)
    except InputError as error:
        first, *listed = str(error).split("\n  ")
        for mistake in listed if re.fullmatch(r"\d+ mistakes:", first) else [first]:
            assert re.search(rf"{re.escape(name)}|^(dataset|model|trainer)\b|no such key", mistake)
            assert not re.search("RawValue|pydantic|Value error", mistake)
    else:
        assert config.trainer.batch_size == 32
        assert read(commented_yaml(config), "printed.yaml") == config


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_every_value_of_a_shipped_config_arrives_in_the_resolved_config(path):
    config = configure(registry.find(path.name.split("-")[0]), Request(path).layers)
    written = {name: keys for name, keys in json.loads(path.read_text()).items() if name != "sweep"}
    assert_contains(config.model_dump(mode="json"), written)


def assert_contains(resolved, written):
    if isinstance(written, dict):
        for key, value in written.items():
            assert_contains(resolved[key], value)
    elif isinstance(written, list):
        for resolved_item, written_item in zip(resolved, written, strict=True):
            assert_contains(resolved_item, written_item)
    elif isinstance(written, str) and written.startswith("../"):
        assert Path(resolved) == ROOT / "configs" / written
    else:
        assert resolved == written


def test_trainer_keys_keep_the_order_in_which_the_release_stored_them():
    unpack_released()
    stored = json.loads(min(Path().rglob("manifest.json")).with_name("config.json").read_text())
    keys = [key for key in TrainerSettings.model_fields if key in stored["trainer"]]
    assert keys == list(stored["trainer"])
