"""The `submit` command: a Slurm job that saves before its time limit, and requeues itself."""

import argparse
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.checkpoint.names import MANIFEST
from launcher.cli import flags, sweep
from launcher.config.trees import flatten
from launcher.core.console import log
from launcher.core.environment import launcher_command, place_of
from launcher.core.errors import Failure, InputError
from launcher.distributed import secret
from launcher.models import registry

if TYPE_CHECKING:
    from launcher.config.schema import Config

# The characters that an #SBATCH line accepts without quotes.
_PLAIN = re.compile(r"[\w.,:=/@+*&|%\[\]()-]+", re.ASCII)
_TIME = re.compile(r"(?:([0-9]+)-)?([0-9]+)(?::([0-9]+))?(?::([0-9]+))?")
_ASKS_FOR_GPUS = re.compile(r" (--gpus|-G|--(gres|tres-per-task)=\S*gpu)")
_BINDS_GPUS = re.compile(r" --(gpus-per-task|gpu-bind|tres-per-task|tres-bind)")
_ASKS_FOR_CPUS = re.compile(r" (--cpus-per-|-c|--tres-per-task=\S*cpu)")
_TEXT_RESOURCES = ("gpus_per_node", "cpus_per_task", "mem", "time", "partition", "account", "qos")
_RESOURCES = ("nodes", "ntasks_per_node", *_TEXT_RESOURCES)
_EXPORT_CPUS = """\
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK  # some versions of srun do not inherit it
"""
_SECRET = """\
# The tasks know each other by this secret, which is new at each start and is stored nowhere.
{variable}=$({python} -I -c {code}) || exit 1
export {variable} SLURM_EXPORT_ENV=ALL
"""
_FORCE = """\
# Pass --force only until this job has claimed the run folder, so that a requeue resumes the run.
grep -qsF "\\"slurm_job\\": \\"$SLURM_JOB_ID\\"" -- {manifest} || command+=(--force)
"""
_FORCE_IN_A_BUCKET = """\
# Pass --force only until this job has claimed the run, so that a requeue resumes it.
if found=$({status}); then
  sed -n '/"slurm_jobs"/,$p' <<<"$found" | grep -qF "\\"$SLURM_JOB_ID\\"" || command+=(--force)
elif [ $? -ne 2 ]; then
  exit 1  # the store did not answer
elif [ "${{SLURM_RESTART_COUNT:-0}}" -eq 0 ]; then
  command+=(--force)  # no run can be read there, and none can be this job's yet
fi
"""
_START_RUN = 'srun "${command[@]}"'
_START_SWEEP = """\
# The sweep starts its own tasks on the job's nodes. The first wait ends when a signal comes.
"${command[@]}" &
sweep=$!
trap 'kill -USR1 "$sweep"' USR1
trap 'kill -TERM "$sweep"' TERM
while kill -0 "$sweep" 2>/dev/null; do wait "$sweep"; done
wait "$sweep\""""
_NOT_FOR_SWEEPS = ("fork", "trainer", "fake", "force", "allow_changes")
_SCRIPT = """\
#!/bin/bash
{directives}

cd {folder} || exit 1
command=({command})
{setup}
{start}
status=$?

# Slurm sends SIGUSR1 before the time limit, and the run then saves and exits with {signalled}.
# Any other status is final: the run is finished, has failed, or was cancelled.
if [ "$status" -eq {signalled} ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def add_command(commands: Any) -> None:
    """Add `submit` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "submit", submit)
    parser.add_argument(
        "sweep", nargs="?", metavar="sweep", help="write `sweep` before EXPERIMENT for a sweep"
    )
    flags.add_run_flags(parser)
    sweep.add_search_flags(parser)
    slurm = parser.add_argument_group("Slurm options, as sbatch takes them")
    slurm.add_argument(
        "--nodes", type=flags.at_least(1), default=1, help="the number of machines (default: 1)"
    )
    slurm.add_argument(
        "--ntasks-per-node",
        type=flags.at_least(1),
        default=1,
        help="processes per machine (default: 1, which uses all of its GPUs)",
    )
    for name in (*_TEXT_RESOURCES, "job_name"):
        slurm.add_argument(flags.flag_of(name), help="passed to sbatch")
    slurm.add_argument(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="any other sbatch option, as in --sbatch=--exclusive",
    )
    slurm.add_argument(
        "--signal-seconds",
        type=flags.at_least(1),
        default=120,
        help="save this many seconds before the time limit (default: 120)",
    )
    parser.add_argument("--print", action="store_true", help="print the script, and submit nothing")


def submit(arguments: argparse.Namespace) -> None:
    """Submit `run` or `sweep` to Slurm, as a job that requeues itself until it is finished."""
    if arguments.sweep not in (None, "sweep"):
        raise InputError(f"submit {arguments.sweep}: give one experiment, or sweep and one.")
    arguments.sweep = bool(arguments.sweep or flags.forwarded(arguments, sweep.SEARCH_FLAGS))
    script = batch_script(arguments)
    layers = flags.request_of(arguments).layers
    experiment = registry.find(arguments.experiment)
    from launcher.assembly.loading import configure
    from launcher.engine.open_run import visible_config

    inherited = visible_config(experiment, arguments.fork, arguments.dir or ".")
    # Report errors now, not after a day in the queue.
    if arguments.sweep:
        _check_sweep(arguments, lambda *swept: configure(experiment, [*layers, *swept]))
        _check_resources(arguments, None)
    else:
        _check_resources(arguments, configure(experiment, [inherited, *layers]).trainer.num_gpus)
    if arguments.print:
        sys.stdout.write(script)
        return
    try:
        done = subprocess.run(
            ["sbatch", "--parsable"], input=script, capture_output=True, text=True, check=False
        )
    except FileNotFoundError:
        raise InputError(
            "sbatch was not found. Submit from a login node, or get the script with --print."
        ) from None
    if done.returncode:
        raise Failure(done.stderr.strip())
    print(f"Submitted batch job {done.stdout.strip().split(';')[0]}")


def _check_sweep(arguments: argparse.Namespace, config_with: Callable[..., "Config"]) -> None:
    """Refuse what `sweep` would, as far as that needs neither the data nor the GPUs."""
    from launcher.config.files import read_assignment
    from launcher.sweep.scheduler import rungs_for

    if extra := flags.forwarded(arguments, _NOT_FOR_SWEEPS):
        raise InputError(f"{extra[0]} is for a single run, and not for a sweep. Leave it out.")
    if arguments.ntasks_per_node > 1:
        raise InputError("A sweep divides each node by --parallel. Leave --ntasks-per-node out.")
    request, gpus = flags.request_of(arguments), (arguments.gpus_per_node or "").rpartition(":")[2]
    count = len(request.gpu_ids() or ()) or (int(gpus) if gpus.isdecimal() else 0)
    if count % (arguments.parallel or 1):
        raise InputError(f"--parallel {arguments.parallel} cannot share {count} GPUs evenly.")
    space = sweep.space_of(arguments)
    has_epochs = any("trainer.max_epochs" in flatten(layer) for layer in request.layers)
    for trial in (own for draw in space.extreme_draws() or [()] for own in space.trials(draw)):
        trainer = config_with(*map(read_assignment, trial.assignments)).trainer
        if arguments.halving and has_epochs and trainer.max_epochs:  # or the data decides them
            candidates = space.count * space.candidates_per_draw
            rungs_for(arguments.halving, candidates, trainer.max_epochs, trainer.eval_every_epochs)


def batch_script(arguments: argparse.Namespace) -> str:
    """Return the shell script that sbatch gets for the parsed `submit` arguments."""
    directives = [f"#SBATCH {option}" for option in _sbatch_options(arguments)]
    place = place_of(
        arguments.dir or Path("runs", registry.short_name(arguments.experiment)), "--dir"
    )
    python, code = shlex.quote(sys.executable), shlex.quote(secret.MAKE_ONE)
    setup = _SECRET.format(variable=secret.VARIABLE, python=python, code=code)
    if arguments.sweep:  # whose trials each have one host
        setup = "export SLURM_EXPORT_ENV=ALL\n"
    if arguments.force and isinstance(place, Path):
        setup += _FORCE.format(manifest=shlex.quote(str(place / MANIFEST)))
    elif arguments.force:
        status = [*launcher_command(), "status", "--json", str(place)]
        setup += _FORCE_IN_A_BUCKET.format(status=shlex.join(status))
    if arguments.cpus_per_task:
        setup += _EXPORT_CPUS
    return _SCRIPT.format(
        directives="\n".join(directives),
        folder=shlex.quote(str(Path.cwd())),
        command=shlex.join(_command(arguments)),
        setup=setup,
        start=_START_SWEEP if arguments.sweep else _START_RUN,
        signalled=128 + signal.SIGUSR1,
    )


def _check_resources(arguments: argparse.Namespace, num_gpus: int | None) -> None:
    """Refuse GPUs that the job does not ask Slurm for, and warn if one CPU would feed them."""
    options = " ".join(_sbatch_options(arguments))
    has_gpus = bool(_ASKS_FOR_GPUS.search(options))
    wanted = f"--gpus {arguments.gpus}" if arguments.gpus else f"trainer.num_gpus={num_gpus}"
    # A job with whole nodes may use their GPUs where Slurm does not manage them.
    if num_gpus and not has_gpus and "--exclusive" not in options:
        raise InputError(
            f"{wanted} chooses among the job's GPUs, but the job asks Slurm for none. Ask with "
            "--gpus-per-node COUNT; the run then uses all of them."
        )
    per_node = (arguments.gpus_per_node or "").rpartition(":")[2]
    gpu_ids = flags.request_of(arguments).gpu_ids()
    needed = max(gpu_ids) + 1 if gpu_ids else (num_gpus or 0) * arguments.ntasks_per_node
    if per_node.isdecimal() and "," not in arguments.gpus_per_node and needed > int(per_node):
        raise InputError(
            f"{wanted} needs {needed} GPUs on each node, but --gpus-per-node is {per_node}. Leave "
            "it out to use all that the job has."
        )
    tasks, is_bound = arguments.ntasks_per_node, bool(_BINDS_GPUS.search(options))
    if tasks > 1 and not is_bound and gpu_ids:
        raise InputError(
            f"{wanted} would give the same GPUs to all {tasks} tasks of a node. Leave it out, and "
            "they split the node's GPUs."
        )
    if not is_bound and per_node.isdecimal() and int(per_node) % tasks:
        raise InputError(
            f"--ntasks-per-node {tasks} cannot share --gpus-per-node {per_node} evenly. Change one."
        )
    if has_gpus and not _ASKS_FOR_CPUS.search(options):
        log.warning(
            "Without --cpus-per-task, Slurm may give each task one CPU to feed all its GPUs. Ask "
            "for about 8 a GPU."
        )


def _sbatch_options(arguments: argparse.Namespace) -> list[str]:
    # Slurm may send the signal up to a minute early.
    if arguments.time and _seconds(arguments.time) < arguments.signal_seconds + 60:
        raise InputError(
            f"--time {arguments.time} leaves no time to train before --signal-seconds "
            f"{arguments.signal_seconds}. Make it at least a minute longer than that."
        )
    job_name = arguments.job_name or registry.short_name(arguments.experiment)
    options = [
        "--job-name=" + re.sub(r"[^\w.-]+", "_", job_name, flags=re.ASCII),
        *flags.forwarded(arguments, _RESOURCES),
        f"--signal={'B:' if arguments.sweep else ''}USR1@{arguments.signal_seconds}",
        "--requeue",
        "--open-mode=append",
        *arguments.sbatch,
    ]
    for option in options:
        if not option.startswith("-") or not _PLAIN.fullmatch(option):
            raise InputError(
                f"{option!r} is not valid in an #SBATCH line. Write it as --name=value, without "
                "spaces or quotes."
            )
    return options


def _command(arguments: argparse.Namespace) -> list[str]:
    command = [*launcher_command(), "sweep" if arguments.sweep else "run", arguments.experiment]
    names = ("config", "data", "dir", "load", "fork", "trainer", "gpus", "set", *sweep.SEARCH_FLAGS)
    return command + flags.forwarded(arguments, (*names, "fake", "allow_changes", "trust_code"))


def _seconds(time: str) -> int:
    """Convert one of Slurm's time formats to seconds."""
    match = _TIME.fullmatch(time)
    if not match:
        raise InputError(f"--time {time}: should be MINUTES, MM:SS, HH:MM:SS or DAYS-HH:MM:SS.")
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1)
    return int(days or 0) * 86400 + sum(int(part or 0) * unit for part, unit in zip(parts, units))
