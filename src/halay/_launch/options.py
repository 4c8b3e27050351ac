"""From the user's choices to a job: what is refused, what is ignored, and what the ranks are told."""

import re
from collections.abc import Mapping

from halay._config import RENDEZVOUS_VARIABLE, Placement, read_settings
from halay._launch.flags import FLAGS, Choices, why_variable_is_ignored
from halay._launch.hosts import Host, parse_hosts, place_locally
from halay._launch.job import Job, LaunchError, NotSupportedError

_GRACE_SECONDS = 3.0
_EXAMPLE = "as in: horovodrun -np 2 python train.py"


def make_job(choices: Choices, command: list[str], inherited: Mapping[str, str]) -> tuple[Job, list[str]]:
    """The job, and a notice for each reason that something the user set has no effect."""
    for key, choice in choices.items():
        if FLAGS[key].refused and choice.value is not False:
            raise NotSupportedError(f"{choice.spelling}: {FLAGS[key].refused}")
    values = {key: choice.value for key, choice in choices.items()}
    assigned, command = _split_assignments(command)
    if not command:
        raise LaunchError(f"there is no command to run. Put it after the flags, {_EXAMPLE}")
    size = values.get("--num-proc")
    if "--hosts" in values:
        hosts = parse_hosts(values["--hosts"])
    elif size:
        hosts = [Host("localhost", size)]
    else:
        raise LaunchError(f"the number of ranks is missing. Put -np before the command, {_EXAMPLE}")
    environment = {"PYTHONUNBUFFERED": "1", **inherited, **_variables_for(choices), **assigned}
    _check_settings(environment)
    job = Job(
        command,
        place_locally(hosts, size),
        environment,
        grace_seconds=values.get("--grace-seconds", _GRACE_SECONDS),
        output_folder=values.get("--output-filename"),
        timestamps=values.get("--prefix-output-with-timestamp", False),
        verbose=values.get("--verbose", False),
    )
    return job, _notices(choices, environment)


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
        elif flag.variable and not flag.ignored and not flag.refused:
            variables[flag.variable] = str(choice.value).removesuffix(".0")
    return variables


def _check_settings(environment: dict[str, str]) -> None:
    """Read the settings as a rank will, so that a bad one is reported once and before any work is done."""
    try:
        read_settings(environment | Placement().as_environment() | {RENDEZVOUS_VARIABLE: "unused"})
    except ValueError as error:
        raise LaunchError(str(error)) from None


def _notices(choices: Choices, environment: Mapping[str, str]) -> list[str]:
    names_by_reason: dict[str, list[str]] = {}
    for key, choice in choices.items():
        names_by_reason.setdefault(FLAGS[key].ignored, []).append(choice.spelling)
    for name in sorted(environment.keys() - Placement().as_environment().keys()):
        if name.startswith("HOROVOD_") and environment[name]:
            names_by_reason.setdefault(why_variable_is_ignored(name), []).append(name)
    return [f"ignoring {', '.join(names)}: {reason}." for reason, names in names_by_reason.items() if reason]
