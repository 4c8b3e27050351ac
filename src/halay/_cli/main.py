"""The entry points of `halay` and `horovodrun`."""

import atexit
import contextlib
import gc
import importlib
import signal
import sys

from halay._errors import notice
from halay._launch.agent_process import head_start
from halay._version import VERSION

_SUBCOMMANDS = {
    "run": "start a job of several ranks (`horovodrun` is the same command)",
    "status": "show what each rank of your running jobs is doing",
    "doctor": "check that hosts are ready for a job, and say how to fix them",
    "cluster": "create, scale and delete clusters, here or on Kubernetes",
    "console": "do the same in a web page",
    "demo": "train a small model on several ranks",
    "bench": "measure collectives and training beside Gloo and MPI",
}
_HELP = "\n".join(
    [
        "usage: halay COMMAND [ARGUMENT ...]\n",
        *(f"  {name:<9}{summary}" for name, summary in _SUBCOMMANDS.items()),
        "\nexample: halay run -np 2 python train.py",
        "`halay COMMAND --help` describes a command.",
    ]
)


def main(arguments: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name in ("-h", "--help", "help"):
        print(_HELP)
        return 0
    if name in ("-v", "--version"):
        print(VERSION)
        return 0
    if name not in _SUBCOMMANDS:
        if name:
            notice(f"{name!r} is not a command.")
        print(_HELP, file=sys.stderr)
        return 2
    if name == "run":
        atexit.register(gc.freeze)  # Or the interpreter would go over every object several times before it ends.
    try:
        with head_start() if name == "run" else contextlib.nullcontext():
            # Imported on demand, so that `run` does not pay for the frameworks that the others load.
            return int(importlib.import_module(f"halay._cli.{name}").main(rest))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def horovodrun() -> int:
    return main(["run", *sys.argv[1:]])
