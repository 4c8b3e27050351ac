"""The entry points of `halay` and `horovodrun`."""

import atexit
import contextlib
import gc
import importlib
import os
import signal
import sys

from halay._cli.printing import print_result
from halay._errors import notice
from halay._launch.agent_process import head_start
from halay._version import VERSION

# With fewer, even imports fail.
_FEWEST_FILES = 16
# Each is a module of this package.
COMMANDS = ("run", "status", "doctor", "cluster", "console", "demo", "bench")
_HELP = """\
usage: halay COMMAND [ARGUMENT ...]

jobs:
  run      start a job of several ranks (`horovodrun` is the same command)
  status   show what each rank of your running jobs is doing
  doctor   check that hosts are ready for a job, and say how to fix them
clusters:
  cluster  create, scale and delete clusters, here or on Kubernetes
  console  do the same in a web page
trying it out:
  demo     train a small model on several ranks
  bench    measure collectives and training beside Gloo and MPI

example:
  halay run -np 2 python train.py

`halay COMMAND --help` describes a command, and `halay -v` shows the version.
"""


def main(arguments: list[str] | None = None) -> int:
    atexit.register(_drop_unwritten_notices)
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name in ("-h", "--help", "help"):
        return print_result(_HELP)
    if name in ("-v", "--version"):
        return print_result(f"{VERSION}\n")
    if name.startswith(("-", "python")) or name.endswith(".py"):
        notice(f"{name!r} is not a command. To start a job, put `run` first: halay run -np 2 python train.py")
        return 2
    if name not in COMMANDS:
        if name:
            notice(f"{name!r} is not a command.")
        print(_HELP, end="", file=sys.stderr)
        return 2
    if 0 <= (limit := os.sysconf("SC_OPEN_MAX")) < _FEWEST_FILES:
        notice(f"the limit of {limit} open files is too low for any command. Raise it with `ulimit -n 1024`.")
        return 2
    if name == "run":
        atexit.register(gc.freeze)  # Or the interpreter would go over every object several times before it ends.
    try:
        with head_start() if name == "run" and not _only_asks(rest) else contextlib.nullcontext():
            # Imported on demand, so that `run` does not pay for the frameworks that the others load.
            return int(importlib.import_module(f"halay._cli.{name}").main(rest))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _drop_unwritten_notices() -> None:
    """Or Python would try again as it exits, and replace the exit code with 120."""
    try:
        if sys.stderr is not None:
            sys.stderr.flush()
    except (OSError, ValueError):
        sys.stderr = None


def _only_asks(arguments: list[str]) -> bool:
    """Then no program may start. The parser takes too long to import, and a false hit only loses the head start."""
    is_question = any(word.endswith(("dry-run", "-help", "-version", "check-build")) for word in arguments)
    return is_question or arguments[:1] in (["-h"], ["-v"], ["-cb"])


def horovodrun() -> int:
    return main(["run", *sys.argv[1:]])
