"""`--auto`, `--split-data` and `--shard`: the command, the variables and the size of a job that runs a plain script."""

import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

from halay._config import Mode, usable_cores
from halay._launch.elastic.terms import is_elastic
from halay._launch.flags import Choices
from halay._launch.job import LaunchError, VisibleDevices
from halay._launch.readiness import is_python
from halay._launch.schedulers import read_allocation
from halay._launch.visible_devices import HostDevices

GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
# Switches, and then perhaps the one option that takes a value.
_PYTHON_OPTIONS = re.compile(r"-([bBdEiIOPqRsuv]*)(?:([cmWX])(.*))?", re.DOTALL)


def choose_mode(choices: Choices) -> Mode | None:
    asked = [mode for mode in Mode if f"--{mode}" in choices]
    if Mode.SHARD in asked and Mode.SPLIT_DATA in asked:
        raise LaunchError("--shard and --split-data exclude each other. Give one of them.")
    if asked and is_elastic(choices):
        raise LaunchError(
            f"--{asked[-1]} runs a plain script, which has no state to go on from when the ranks change. Remove "
            "--min-np, --max-np and --host-discovery-script. --max-restarts works."
        )
    return asked[-1] if asked else None


def command_for(mode: Mode, command: list[str]) -> list[str]:
    """The same interpreter with the same options runs the script through `halay._auto`."""
    interpreter, *words = _with_interpreter(mode, command)
    options: list[str] = []
    while words and words[0].startswith("-"):
        match = _PYTHON_OPTIONS.fullmatch(word := words.pop(0))
        if not match or word == "-":
            raise LaunchError(f"--{mode} cannot run `python {word}`. Name a script, a module (-m) or code (-c).")
        switches, option, value = match.groups()
        options += [f"-{switches}"] * bool(switches)
        if option and not value and not words:
            raise LaunchError(f"python's -{option} takes a value.")
        if option in ("c", "m"):
            words = [f"-{option}", value or words.pop(0), *words]
            break
        if option:
            options += [f"-{option}", value or words.pop(0)]
    if not words:
        raise LaunchError(f"--{mode} needs a script to run, as in: halay run --{mode} python train.py")
    return [interpreter, *options, "-m", "halay._auto", mode, *words]


def _with_interpreter(mode: Mode, command: list[str]) -> list[str]:
    import shutil  # Other jobs start sooner without it.

    if is_python(command[0]):
        return command
    if path := shutil.which(command[0]):
        with open(path, "rb") as file:
            first_line = os.fsdecode(file.readline(1024))
        words = first_line[2:].split() if first_line.startswith("#!") else []
        if words and os.path.basename(words[0]) == "env":
            words = [word for word in words[1:] if word != "-S"]
        if words and is_python(words[0]):
            return [*words, path, *command[1:]]
    if command[0].endswith(".py"):
        raise LaunchError(f"put the interpreter before a script: halay run --{mode} python {shlex.join(command)}")
    raise LaunchError(
        f"--{mode} runs a Python script, which {command[0]} is not. If it starts one, put `halay run --{mode}` before "
        "that script's own command."
    )


def common_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Sets of strings must have the same order on every rank."""
    if environment.get("PYTHONHASHSEED", "") not in ("", "random"):
        return {}
    return {"PYTHONHASHSEED": str(int.from_bytes(os.urandom(4)))}


def with_default_size(flags: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    """On one host that is every GPU, or else the cores. Several hosts have their slots."""
    if flags.keys() & {"--num-proc", "--hosts", "--hostfile"}:
        return dict(flags)
    if allocation := read_allocation(environment):
        names = {host.name for host in allocation.hosts}
        if len(names) > 1 or ("SLURM_JOB_ID" in environment and environment.get("SLURMD_NODENAME") not in names):
            return dict(flags)
    variable = flags.get("--visible-devices-env", GPU_VARIABLE)
    devices = HostDevices(VisibleDevices(variable), os.uname().nodename, environment)
    return {**flags, "--num-proc": devices.count_gpus() or usable_cores()}
