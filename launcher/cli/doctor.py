"""The `doctor` command."""

import argparse
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.assembly.request import Request
from launcher.cli import flags
from launcher.core import signals
from launcher.core.errors import InputError
from launcher.core.files import to_json
from launcher.doctor.machine import Check


def add_command(commands: Any) -> None:
    """Add `doctor` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "doctor", doctor)
    parser.add_argument(
        "--dir",
        type=flags.path_of("--dir"),
        default=Path(),
        help="a folder on the file system that will hold the runs (default: this one)",
    )
    parser.add_argument("--gpus", metavar="0,1", help="the GPUs to try (default: all)")
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")


def doctor(arguments: argparse.Namespace) -> int:
    """Describe this machine, and try training, killing, resuming and exporting on it."""
    from launcher.doctor import machine

    gpu_ids = Request(gpus=arguments.gpus).gpu_ids()
    try:
        folder = next(path for path in (arguments.dir, *arguments.dir.parents) if path.exists())
        scratch = tempfile.TemporaryDirectory(prefix=".launcher-doctor-", dir=folder)
    except OSError as error:
        raise InputError(
            f"{arguments.dir.absolute()}: cannot be written ({error.strerror}). Name the folder "
            "for runs with --dir."
        ) from error
    checks = []
    with scratch, signals.deferred():
        facts: dict[str, Any] = {
            "versions": machine.versions(),
            "cpus": machine.cpus(),
            "file_system": machine.file_system(folder),
        }
        if not arguments.json:
            print("\n".join(_describe(facts)), end="\n\n", flush=True)
        for check in _checks(Path(scratch.name).absolute(), gpu_ids, facts):
            checks.append(check)
            if not arguments.json:
                print("\n".join(check.lines()), flush=True)
    failed = sum(check.status == "failed" for check in checks)
    if arguments.json:
        report = {"ok": not failed, **facts, "checks": list(map(dataclasses.asdict, checks))}
        print(to_json(report).decode())
    else:
        print(f"\n{failed} of {len(checks)} checks failed." if failed else "\nNo check failed.")
    return 1 if failed else 0


def _checks(
    scratch: Path, gpu_ids: tuple[int, ...] | None, facts: dict[str, Any]
) -> Iterator[Check]:
    """Yield each check as soon as it is done, and add the GPUs to `facts`."""
    from launcher.doctor import machine, trials

    yield from machine.file_system_checks(scratch)
    facts["gpus"] = []
    probe = trials.call(machine.probe_gpus, gpu_ids)
    if probe.status == InputError.exit_status:
        raise InputError(probe.output.rpartition("error: ")[2].strip())
    if probe.status != 0:
        cure = "Install the launcher again, in a new virtual environment."
        yield Check("TensorFlow", "failed", probe.last_words(), cure)
        return
    gpus = facts["gpus"] = probe.value["gpus"]
    if probe.value["missing"]:
        yield _with_cure("failed", probe.value["missing"])
    elif not gpus:
        yield Check("devices", "ok", "no GPU, so runs use the CPU")
    for gpu in gpus:
        detail = f"{gpu['name']}, compute capability {gpu['compute_capability']}"
        yield Check(f"GPU {gpu['number']}", "ok", detail)
    for warning in probe.value["warnings"]:
        yield _with_cure("warning", warning)
    compiles = any(float(gpu["compute_capability"] or 0) >= 9 for gpu in gpus)
    yield from trials.training_checks(scratch, tuple(gpu["number"] for gpu in gpus), compiles)


def _with_cure(status: Any, warning: str) -> Check:
    """Make a check of a run's warning, whose first sentence is the finding."""
    finding, _, cure = warning.partition(". ")
    return Check("devices", status, finding, cure)


def _describe(facts: dict[str, Any]) -> Iterator[str]:
    for name, version in facts["versions"].items():
        yield f"{name:<24}{version or 'not installed'}"
    cpus, disk = facts["cpus"], facts["file_system"]
    yield f"{'CPUs':<24}{cpus['usable']} of {cpus['installed']}, {cpus['model']}"
    yield f"{'memory':<24}{cpus['memory_gb']} GB"
    yield f"{'file system':<24}{disk['type']} at {disk['path']}, {disk['free_gb']} GB free"
