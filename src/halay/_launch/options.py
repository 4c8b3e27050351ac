"""From the user's choices to a job: what is refused, what is ignored, and what the ranks are told."""

import json
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from halay._config import (
    COLLECTED_VARIABLE,
    COLLECTOR_VARIABLE,
    RENDEZVOUS_VARIABLE,
    TIMELINE_VARIABLE,
    WORKER_VARIABLE,
    Placement,
    Settings,
    read_bucket_limit,
    read_checkpointing,
    read_settings,
    read_timing,
)
from halay._launch import plain
from halay._launch.briefing import working_folder
from halay._launch.elastic.terms import following_the_cluster, is_elastic
from halay._launch.ending import GRACE_SECONDS
from halay._launch.flags import FLAGS, Choices, why_variable_is_ignored
from halay._launch.hosts import is_loopback_name
from halay._launch.job import Job, LaunchError, MpiOptions, Route, VisibleDevices
from halay._launch.routing import EXAMPLE, lay_out
from halay._launch.torchrun import is_set_for_each_rank, job_variables, without_outer_job

# Time to reach the next commit, and to write it.
_SAVING_GRACE_SECONDS = 60.0
_MPI_FLAGS = ("--mpi-args", "--binding-args")
_ELASTIC_FLAGS = ("--elastic-timeout", "--reset-limit", "--blacklist-cooldown-range")
_TRANSPORT_VARIABLES = ("HOROVOD_CONTROLLER", "HOROVOD_CPU_OPERATIONS")


def make_job(choices: Choices, command: list[str], inherited: Mapping[str, str]) -> tuple[Job, list[str]]:
    """The job, and a notice for each reason that something the user set has no effect."""
    for key, choice in choices.items():
        if FLAGS[key].refused:
            raise LaunchError(f"{choice.spelling}: {FLAGS[key].refused}")
    values = {key: choice.value for key, choice in choices.items()}
    max_restarts = values.get("--max-restarts", 0)
    if max_restarts and is_elastic(values):
        raise LaunchError(
            f"{choices['--max-restarts'].spelling} restarts a whole job, but an elastic one goes on without the worker "
            "that failed. Remove it, or remove --min-np, --max-np and --host-discovery-script."
        )
    assigned, command = _split_assignments(command)
    if not command and not values.get("--dry-run"):
        raise LaunchError(f"there is no command to run. Put it after the flags, {EXAMPLE}")
    variables = _variables_for(choices) | _transport_variables(values, inherited)
    environment = {"PYTHONUNBUFFERED": "1", **without_outer_job(inherited), **variables, **assigned}
    for name in (WORKER_VARIABLE, COLLECTED_VARIABLE, COLLECTOR_VARIABLE):  # A rank may start a job of its own.
        environment.pop(name, None)
    environment |= _collection_variables(values, environment)
    if mode := plain.choose_mode(choices):
        command = plain.command_for(mode, command) if command else command
        environment |= plain.common_variables(environment)
        values = plain.with_default_size(values, environment)
    if is_elastic(values):
        values = following_the_cluster(values, environment)
    placements, route, doubt = lay_out(values, environment, _read_settings(environment))
    doubts = [doubt] * bool(doubt)
    if not is_elastic(values):
        environment = job_variables(max_restarts) | environment
        if route and len(route.destinations) > 1 and is_loopback_name(environment.get("MASTER_ADDR", "")):
            doubts.append(f"ignoring MASTER_ADDR={environment.pop('MASTER_ADDR')}: the job has several hosts.")
    mpi = MpiOptions(values.get("--mpi-args", []), values.get("--binding-args"), values.get("--tcp", False))
    is_saving = read_checkpointing(environment) is not None
    job = Job(
        command,
        placements,
        environment,
        grace_seconds=values.get("--grace-seconds", _SAVING_GRACE_SECONDS if is_saving else GRACE_SECONDS),
        output_folder=values.get("--output-filename"),
        timestamps=values.get("--prefix-output-with-timestamp", False),
        verbose=values.get("--verbose", False),
        route=route,
        mpi=mpi if values.get("--mpi") else None,
        assigned=tuple(assigned),
        max_restarts=max_restarts,
        devices=_visible_devices(choices, environment, assigned, route, if_any=bool(mode)),
        is_one_program=bool(mode),
    )
    return job, _notices(choices, job) + doubts


def _visible_devices(
    choices: Choices, environment: Mapping[str, str], assigned: Mapping[str, str], route: Route | None, if_any: bool
) -> VisibleDevices | None:
    is_named = "--visible-devices-env" in choices
    if not is_named and not if_any:
        return None
    spelling, name = choices.get("--visible-devices-env", ("", plain.GPU_VARIABLE))
    if is_set_for_each_rank(name) or name.startswith(("HOROVOD_", "HALAY_", "MASTER_")):
        raise LaunchError(f"{spelling} names {name}, which the job needs. Name one such as CUDA_VISIBLE_DEVICES.")
    is_of_this_node = route is not None and route.scheduler is not None and name not in assigned
    return VisibleDevices(name, None if is_of_this_node else environment.get(name), name in assigned, not is_named)


def _split_assignments(command: list[str]) -> tuple[dict[str, str], list[str]]:
    """Horovod starts its command through `env`, so `horovodrun -np 2 SEED=1 python ...` sets a variable."""
    assigned = {}
    while command and (match := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", command[0], re.DOTALL)):
        assigned[match[1]] = match[2]
        command = command[1:]
    return assigned, command


def _variables_for(choices: Choices) -> dict[str, str]:
    variables = {}
    for key, choice in choices.items():
        flag = FLAGS[key]
        if key == "--stall-check":  # Its variable says the opposite.
            variables[flag.variable] = "0" if choice.value else "1"
        elif key in ("--checkpoint-dir", "--autotune-log-file"):  # The script may change its folder.
            variables[flag.variable] = os.path.join(working_folder(), os.path.expanduser(choice.value))
        elif key == "--fusion-threshold-mb":
            variables[flag.variable] = str(choice.value << 20)
        elif key == "--tcp":
            variables["NCCL_IB_DISABLE"] = "1"
        elif key == "--timeline-filename":
            variables[flag.variable] = choice.value
        elif flag.variable and not flag.ignored:
            variables[flag.variable] = str(choice.value).removesuffix(".0")
    return variables


def _collection_variables(values: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, str]:
    """The launcher writes the timeline, so that it outlasts any host. But mpirun's ranks have no way to it for that."""
    is_under_mpirun = bool(values.get("--mpi"))
    path = "" if is_under_mpirun else read_timing(environment).timeline_path
    if not path and not values.get("--profile"):
        return {}
    path = path and os.path.join(working_folder(), os.path.expanduser(path))
    collected = {
        "profiles": bool(values.get("--profile")),
        "launchers_timeline": path,
        "origin": time.time(),
        "is_under_mpirun": is_under_mpirun,
    }
    return {COLLECTED_VARIABLE: json.dumps(collected)} | ({TIMELINE_VARIABLE: path} if path else {})


def _transport_variables(values: Mapping[str, Any], inherited: Mapping[str, str]) -> dict[str, str]:
    """The ranks go by their launcher unless a variable says otherwise, and a flag overrules that."""
    chosen = [name for name in ("gloo", "mpi") if values.get(f"--{name}")]
    if len(chosen) > 1:
        raise LaunchError("--gloo and --mpi exclude each other. Give one of them.")
    return {variable: name for name in chosen for variable in _TRANSPORT_VARIABLES if variable in inherited}


def _read_settings(environment: dict[str, str]) -> Settings:
    """Read the settings as a rank will, so that a bad one is reported once and before any work is done."""
    try:
        read_checkpointing(environment)
        read_bucket_limit(environment)
        return read_settings(environment | Placement().as_environment() | {RENDEZVOUS_VARIABLE: "unused"})
    except ValueError as error:
        raise LaunchError(str(error)) from None


def _notices(choices: Choices, job: Job) -> list[str]:
    needs_mpi = "" if job.mpi else "only a job that is started with --mpi uses MPI"
    needs = dict.fromkeys(_MPI_FLAGS, needs_mpi)
    if not job.is_elastic:
        needs |= dict.fromkeys(_ELASTIC_FLAGS, "only a job with --min-np or --host-discovery-script is elastic")
    if "--host-discovery-script" not in choices:
        needs["--slots-per-host"] = "it applies to the hosts that a --host-discovery-script prints"
    if not job.environment.get(FLAGS["--checkpoint-dir"].variable):
        needs["--checkpoint-seconds"] = "there is no --checkpoint-dir"
    if not job.environment.get(TIMELINE_VARIABLE) and choices.get("--timeline-mark-cycles", ("", False))[1]:
        needs["--timeline-mark-cycles"] = "there is no --timeline-filename"
    names_by_reason: dict[str, list[str]] = {}
    for key, choice in choices.items():
        names_by_reason.setdefault(needs.get(key, FLAGS[key].ignored), []).append(choice.spelling)
    for name in sorted(job.environment.keys() - Placement().as_environment().keys()):
        if name.startswith("HOROVOD_") and (value := job.environment[name]):
            asks_for_mpi = name in _TRANSPORT_VARIABLES and value.lower() == "mpi"
            names_by_reason.setdefault(needs_mpi if asks_for_mpi else why_variable_is_ignored(name), []).append(name)
    return [f"ignoring {', '.join(names)}: {reason}." for reason, names in names_by_reason.items() if reason]
