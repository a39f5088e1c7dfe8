"""Write docs/config.md from the settings classes: python -m scripts.config_reference"""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from launcher.config import trainer
from launcher.config.schema import DatasetSettings
from launcher.config.settings import MUTABLE_ON_RESUME, Settings, aliases_of
from launcher.config.trainer import TrainerSettings
from launcher.models import registry
from launcher.models.backbones.settings import ViTSettings

_INTRODUCTION = """\
# Config reference

<!-- Generated from the settings classes by `python -m scripts.config_reference`. -->

A config is JSON or YAML with the sections `dataset`, `model` and `trainer`. Each of these layers
overrides those before it: the experiment's defaults, the config that comes with the weights of
`--load`, the file, each `--set`, the other flags. `python -m launcher config EXPERIMENT` prints a
whole config with comments.

- `--set trainer.schedule.warmup=5` sets one key, `--set 'model.image_shape=[64, 64]'` a list, and
  `--set trainer.phases.0.epochs=2` a key in a list's item.
- A section `sweep` holds a [search space](sweeps.md#the-search-space).
- A relative path in a file is relative to that file. `~/` is the home folder.
- A value is read by its key's type. `1e-4`, `"10"` and `10.0` are numbers where a number is
  expected; `no` and `010` stay text in a name. `null`, `~` or no value at all means null.
- JSON may have comments and trailing commas. YAML may have anchors and `<<`; top-level keys that
  start with `x-`, `_` or `.` can hold them. UTF-8, UTF-16 and Windows-1252 are read, with any line
  endings.
- A duplicate key or a syntax error is reported with its line. Wrong keys and values are reported
  all together.
- Some keys have an alias, such as `model.width` for `model.num_hiddens`. It works wherever the key
  does, and either name overrides the other from an earlier layer. Both names in one file, dict or
  sweep are an error. `config.json` and the `config` command use the key's own name. If your own
  settings have a key with an alias's name, that name means your key.

Keys marked † may change when a run is resumed. See [resuming](resuming.md).
"""


def table(section: type[Settings], skip: type[Settings] | None = None) -> Iterator[str]:
    """Yield the lines of a Markdown table of the keys that `section` has and `skip` lacks."""
    aliases = aliases_of(section)
    yield from ("", "| Key | Default | Meaning |", "| --- | --- | --- |")
    for name, field in section.model_fields.items():
        if skip and name in skip.model_fields:
            continue
        key = f"`{name}`"
        if MUTABLE_ON_RESUME in field.metadata:
            key += " †"
        if name in aliases:
            key += f" (alias `{aliases[name]}`)"
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        yield f"| {key} | {_default(field)} | {meaning} |"
    yield ""


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "a section" if isinstance(field.default, Settings) else f"`{json.dumps(field.default)}`"


def page() -> str:
    """Return the whole reference as Markdown."""
    lines = [
        _INTRODUCTION,
        "## `dataset`",
        *table(DatasetSettings),
        "## `trainer`",
        *table(TrainerSettings),
    ]
    sections = {
        "`schedule`, and each of `schedules`": trainer.Schedule,
        "Each of `phases`": trainer.Phase,
        "`early_stopping`": trainer.EarlyStoppingSettings,
        "`distillation`": trainer.Distillation,
        "`notifications`": trainer.Notifications,
    }
    for title, section in sections.items():
        lines += [f"### {title}", *table(section)]
    lines += ["## `model.vit`", *table(ViTSettings)]
    for name in registry.BUILTIN:
        experiment = registry.find(name)
        lines += [
            f"## {name}",
            "",
            f"Defaults of this experiment: `{json.dumps(experiment.defaults)}`",
            "",
        ]
        lines += ["### `model`", *table(experiment.Settings)]
        if experiment.DatasetSettings is not DatasetSettings:
            lines += [
                "### Additional `dataset` keys",
                *table(experiment.DatasetSettings, DatasetSettings),
            ]
    return "\n".join(lines)


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/config.md").write_text(page())
