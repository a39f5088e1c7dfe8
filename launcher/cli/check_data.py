"""The `check-data` command."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from launcher.cli import flags
from launcher.core.errors import InputError, listing
from launcher.core.files import to_json
from launcher.models import registry
from launcher.reporting.summary import text_table

if TYPE_CHECKING:
    from launcher.config.schema import DatasetSettings
    from launcher.dataflows.examples import TargetType

_FINDINGS = {
    "unreadable": "unreadable or truncated",
    "duplicates": "duplicated",
    "in_both_splits": "in more than one split",
}


def add_command(commands: Any) -> None:
    """Add `check-data` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "check-data", check_data)
    parser.add_argument(
        "path", nargs="?", metavar="PATH", help="the data's folder or file, or a built-in name"
    )
    flags.add_config_flags(parser)
    parser.add_argument(
        "--sheet",
        type=flags.path_of("--sheet"),
        metavar="FILE.png",
        help="draw training and validation examples as the model gets them",
    )
    parser.add_argument(
        "--experiment",
        metavar="NAME",
        help="read the data as this experiment does (default: guessed from its labels)",
    )
    parser.add_argument(
        "--load", metavar="WEIGHTS", help="draw the sheet for a run that starts from these weights"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def check_data(arguments: argparse.Namespace) -> int:
    """List damaged, duplicated and unused files, the class balance and the pixels' statistics.

    The exit status is 1 if any image is damaged or duplicated.
    """
    from launcher.dataflows.audit import audit
    from launcher.dataflows.datasets.load import whole_dataset
    from launcher.dataflows.formats.samples import Decoding

    if arguments.sheet and arguments.sheet.suffix.lower() != ".png":
        raise InputError(f"--sheet {arguments.sheet}: should end in .png.")
    if arguments.load and not arguments.sheet:
        raise InputError("--load changes only the picture. Add --sheet FILE.png.")
    arguments.data = [arguments.path, *(arguments.data or ())] if arguments.path else arguments.data
    dataset, target, instances = _what_to_open(arguments)
    if not (dataset.name or dataset.path):
        raise InputError("Give the data to check: check-data PATH.")
    data = whole_dataset(dataset, target, instances=instances)
    found = audit(data, Decoding.of(dataset))
    if arguments.sheet:
        from launcher.compat.startup import start_tensorflow

        start_tensorflow()
        from launcher.inference.example_sheet import write_sheet

        write_sheet(arguments.sheet, arguments.experiment, flags.request_of(arguments), data)
    if arguments.json:
        sys.stdout.write(to_json(found).decode())
    else:
        _print_findings(found)
    return int(any(found[key] for key in _FINDINGS))


def _print_findings(found: dict[str, Any]) -> None:
    sizes = ", ".join(f"{count:,} in {split}" for split, count in found["images"].items())
    print(f"{found['layout']}: {sizes}")
    for key, title in _FINDINGS.items():
        print(f"{title}: {len(found[key]) or 'none'}")
        for item in found[key]:
            print("  " + (item if isinstance(item, str) else " = ".join(item)))
    print(f"unused: {len(found['unused']) or 'none'}", end="")
    print(listing([f"{path}: {why}" for path, why in found["why_unused"].items()]))
    for fault, places in found.get("box_faults", {}).items():
        print(f"{fault}: {len(places):,}{listing(places, len(places))}")
    for key in ("pixel_mean", "pixel_std"):
        print(f"{key}: [{', '.join(f'{value:.4f}' for value in found[key])}]")
    for title, counts in (("class", found["classes"]), ("split", found.get("boxes"))):
        if counts:
            columns = (name.replace("_", " ") for name in next(iter(counts.values())))
            rows = [[name, *row.values()] for name, row in counts.items()]
            print("\n" + text_table([[title, *columns], *rows]))


def _what_to_open(arguments: argparse.Namespace) -> tuple["DatasetSettings", "TargetType", bool]:
    """Return the `dataset` section, the target type, and whether masks of instances are wanted."""
    from launcher.config.schema import BoxDataset, DatasetSettings, MaskDataset
    from launcher.dataflows.datasets.opening import guess_target
    from launcher.dataflows.examples import ANY_OBJECTS, BOXES, LABEL, MASK

    if arguments.experiment:
        experiment = registry.find(arguments.experiment)
        from launcher.assembly.loading import configure
        from launcher.models.base.dataset_experiment import DatasetExperiment

        if issubclass(experiment, DatasetExperiment):
            config = configure(experiment, flags.request_of(arguments).layers)
            return config.dataset, experiment.target_type, experiment.needs_instances(config.model)
    dataset = _section(DatasetSettings, arguments)
    target = guess_target(dataset)
    if target is not LABEL:
        dataset = _section(MaskDataset if target is MASK else BoxDataset, arguments)
    return dataset, ANY_OBJECTS if target is BOXES else target, False


def _section(settings: Any, arguments: argparse.Namespace) -> Any:
    """Return the `dataset` section with those of the given keys that `settings` has."""
    from launcher.config.resolve import config_class, merge_layers, resolve
    from launcher.config.schema import ModelSettings

    schema = config_class(settings, ModelSettings)
    section = merge_layers(schema, flags.request_of(arguments).layers).get("dataset")
    given = section if isinstance(section, dict) else {}
    known = {key: value for key, value in given.items() if key in settings.model_fields}
    return resolve(schema, [{"dataset": known}]).dataset
