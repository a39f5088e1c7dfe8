"""Reporting a crash, after which no code of this process runs.

Python's fault handler writes the signal and the stacks into a pipe. A small process at its other
end tells the terminal, the run's log and `status`. That process runs this file without the
package, so the file imports nothing but the standard library.
"""

import contextlib
import faulthandler
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_FAULT = "Fatal Python error: "
_FILES, _GOODBYE = "files ", "goodbye"

_pipe: int | None = None


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Have a fatal signal inside the block named on the present standard error."""
    global _pipe
    if faulthandler.is_enabled():  # The program reports its faults itself.
        yield
        return
    reader, _pipe = os.pipe()
    # The shell leaves at once, so the watcher is no child of the run, nor in its process group.
    command = ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh", sys.executable, "-IS", __file__]
    subprocess.run(command, stdin=reader, stdout=subprocess.DEVNULL, start_new_session=True)
    os.close(reader)
    faulthandler.enable(_pipe)
    try:
        yield
    finally:
        say_goodbye()
        _let_go()


def report_to(log: Path, progress: Path) -> None:
    """Name the run's log, which gets the stacks, and its file of progress, which the reason."""
    _send(_FILES + json.dumps([str(log.absolute()), str(progress.absolute())]))


def say_goodbye() -> None:
    """Note that the process ends of its own accord."""
    _send(_GOODBYE)


def _send(line: str) -> None:
    if _pipe is not None:
        with contextlib.suppress(OSError):
            os.write(_pipe, f"{line}\n".encode())


def _let_go() -> None:
    global _pipe
    if _pipe is not None:
        faulthandler.disable()
        os.close(_pipe)
        _pipe = None


def _watch() -> None:
    log = progress = None
    for line in sys.stdin:
        if line.startswith(_GOODBYE):
            return
        if line.startswith(_FILES):
            log, progress = map(Path, json.loads(line.removeprefix(_FILES)))
        elif line.startswith(_FAULT):
            reason = f"crashed: {line.removeprefix(_FAULT).strip()}"
            if progress:
                with contextlib.suppress(OSError):
                    progress.write_text(json.dumps({"crash": reason}))
            where = f" {log} has the stacks." if log else ""
            print(f"error: The process {reason}.{where}", file=sys.stderr, flush=True)
            with log.open("a") if log else contextlib.nullcontext(sys.stderr) as file:
                file.write(line + sys.stdin.read())
            return
    print("error: The process was killed, perhaps for lack of memory.", file=sys.stderr)


if __name__ == "__main__":
    _watch()
else:
    os.register_at_fork(after_in_child=_let_go)  # A worker's death is not the run's.
