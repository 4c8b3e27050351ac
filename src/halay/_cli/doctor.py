"""`halay doctor`: reads the launcher's own flags, so that it visits the hosts that a job would, in the same way."""

import os
import sys
from typing import Any

from halay._cli.printing import print_result
from halay._config import Settings, read_settings
from halay._doctor.chart import Expectations
from halay._doctor.checkup import examine
from halay._doctor.diagnosis import diagnose
from halay._doctor.facts import read_digest
from halay._doctor.report import count_unfit, render
from halay._errors import notice
from halay._launch.briefing import working_folder
from halay._launch.command_line import parse
from halay._launch.flags import FLAGS
from halay._launch.job import Destination, LaunchError, Route, Way
from halay._launch.routing import lay_out
from halay._launch.schedulers import read_allocation

_HELP = """\
usage: halay doctor [HOSTS] [SCRIPT] [FLAG ...]

Check each host's login, Python, packages, files, GPUs and network, and say how
to fix each problem. The exit code is 1 if a host is not ready.

what to check:
  HOSTS, -H HOSTS           as for halay run (the scheduler's, or this machine)
  --hostfile FILE           read the hosts from a file
  -np N                     only the hosts that N ranks would fill
  SCRIPT                    a file that must be the same on every host; its
                            name ends in .py or .sh, or has a /
how to reach them:
  -p PORT, -i KEY_FILE      how to log in with SSH
  --network-interface LIST  test these interfaces only
  --start-timeout S         how long a login may take

example:
  halay doctor node1:2,node2:2 train.py
"""
_FLAGS_WITH_VARIABLES = ("--network-interfaces", "--start-timeout")
KEYS = ("--hosts", "--hostfile", "--num-proc", "--ssh-port", "--ssh-identity-file", "--help", *_FLAGS_WITH_VARIABLES)
_LOCAL_START_SECONDS = 120.0


def main(arguments: list[str]) -> int:
    try:
        flags, script = _read_arguments(arguments)
        if "--help" in flags:
            return print_result(_HELP)
        given = {FLAGS[key].variable: str(flags[key]) for key in _FLAGS_WITH_VARIABLES if key in flags}
        settings = _read_settings(given)
        route = _find_route(flags, {**os.environ, **given}, settings)
        folder = working_folder()
    except LaunchError as error:
        notice(str(error))
        return 2
    digest = read_digest(script)[0] if script else ""
    expected = Expectations(sys.executable, folder, script, digest, settings.interfaces)
    charts = examine(route, expected)
    diagnose(charts, expected)
    return print_result(f"{render(charts)}\n") or int(count_unfit(charts) > 0)


def _read_arguments(arguments: list[str]) -> tuple[dict[str, Any], str | None]:
    flags: dict[str, Any] = {}
    words = []
    while arguments:
        choices, arguments = parse(arguments)
        for key, choice in choices.items():
            if key not in KEYS:
                raise LaunchError(f"{choice.spelling} is not a flag of halay doctor. See `halay doctor --help`.")
            flags[key] = choice.value
        words += arguments[:1]
        arguments = arguments[1:]
    scripts = [word for word in words if word.endswith((".py", ".sh")) or os.sep in word]
    lists = [word for word in words if word not in scripts]
    if len(scripts) > 1 or len(lists) + ("--hosts" in flags or "--hostfile" in flags) > 1:
        raise LaunchError(
            "halay doctor takes one list of hosts and one script, with no command, "
            "as in: halay doctor node1,node2 train.py"
        )
    if lists:
        flags["--hosts"] = lists[0]
    return flags, scripts[0] if scripts else None


def _read_settings(given: dict[str, str]) -> Settings:
    """From Horovod's variables alone: those of another launcher that we may be running under are about its ranks."""
    variables = (FLAGS[key].variable for key in _FLAGS_WITH_VARIABLES)
    try:
        return read_settings({name: os.environ[name] for name in variables if name in os.environ} | given)
    except ValueError as error:
        raise LaunchError(str(error)) from None


def _find_route(flags: dict[str, Any], environment: dict[str, str], settings: Settings) -> Route:
    if not flags.keys() & {"--hosts", "--hostfile", "--num-proc"} and read_allocation(environment) is None:
        flags = flags | {"--num-proc": 1}
    placements, route, doubt = lay_out(flags, environment, settings)
    if doubt:
        notice(doubt)
    here = Destination(placements[0].hostname, Way.LOCAL, [placement.rank for placement in placements])
    return route or Route([here], None, None, _LOCAL_START_SECONDS, _LOCAL_START_SECONDS)
