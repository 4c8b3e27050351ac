"""What differs between the ways to a shell on a host: SSH, srun, or none for this machine."""

import os
import sys

from halay._launch.job import Destination, Way
from halay._launch.login import LOGIN_COMMAND, SHELL
from halay._launch.srun import explain_srun_failure, srun_command, srun_environment
from halay._launch.ssh import CLIENT_VARIABLES, explain_ssh_failure, spell_login, ssh_command


def client_command(destination: Destination, identity: str | None) -> list[str]:
    """It starts a shell that reads a script. Making it may take a while, as SSH is asked for its settings."""
    name, way, _, user, port, share = destination
    if way is Way.SSH:
        return [*ssh_command(name, user, port, identity), LOGIN_COMMAND]
    if way is Way.SRUN:
        return [*srun_command(name, share), SHELL]
    return [SHELL]


def client_environment(way: Way) -> dict[str, str]:
    if way is Way.SRUN:
        return srun_environment(os.environ)
    return {**os.environ, **CLIENT_VARIABLES} if way is Way.SSH else dict(os.environ)


def explain_client_failure(destination: Destination, errors: str) -> tuple[str, str] | None:
    """The problem and its fix, if the client's error output shows a known one."""
    if destination.way is Way.SSH:
        return explain_ssh_failure(destination, errors)
    return explain_srun_failure(errors) if destination.way is Way.SRUN else None


def advise_a_trial(destination: Destination) -> str:
    """For a failure that is not known."""
    prefixes = {
        Way.SSH: f"ssh {spell_login(destination)} ",
        Way.SRUN: f"srun --overlap -N1 -n1 -w {destination.name} ",
    }
    return f"Check that `{prefixes.get(destination.way, '')}{sys.executable} -V` works."
