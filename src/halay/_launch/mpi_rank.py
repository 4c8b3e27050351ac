"""Stands between mpirun and one rank's command, and sets the variables that only the rank's own host can know.

MPICH's mpirun overlooks a failure before MPI_Init, and the other ranks would wait there for ever. So under that one,
this process stays and ends the job if the command fails.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

from halay._config import Placement
from halay._control.addresses import own_addresses
from halay._errors import notice
from halay._launch.blame import describe_status, exit_code
from halay._launch.environment import MPI_PLAN_VARIABLE, inherited_environment
from halay._launch.job import LaunchError, VisibleDevices
from halay._launch.processes import STOP_SIGNALS, survivable_signals
from halay._launch.readiness import cannot_run
from halay._launch.torchrun import Site, host_variables, master_for, rank_variables
from halay._launch.visible_devices import HostDevices

# For mpirun to show the last output, and for the peers' own error handlers.
_LAST_WORDS_SECONDS = 0.3
# The variables with the rank, the size, the local rank and the local size.
_PLACES = {
    "openmpi": [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    "mpich": ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
}


def main(family: str, command: list[str]) -> int:
    host = os.uname().nodename
    try:
        environment = _complete(inherited_environment(), family, host)
        if family == "openmpi":
            _become(command, environment)
        for number in (*STOP_SIGNALS, *survivable_signals()):  # mpirun signals the whole process group.
            signal.signal(number, lambda number, frame: None)
        status = subprocess.call(command, env=environment, close_fds=False)
        code, text = exit_code(status), f"rank {os.environ.get('PMI_RANK')} ({host}) {describe_status(status)}."
    except LaunchError as error:
        code, text = 2, str(error)
    except OSError as error:
        code, text, _ = cannot_run(OSError(error.errno, error.strerror, command[0]), command[0], host)
    if code:
        notice(text)
    if code and family == "mpich":
        time.sleep(_LAST_WORDS_SECONDS)
        with contextlib.suppress(OSError, KeyError):  # It is closed if the rank has called MPI_Finalize.
            os.write(int(os.environ["PMI_FD"]), f"cmd=abort exitcode={code}\n".encode())
    return code


def _complete(environment: dict[str, str], family: str, host: str) -> dict[str, str]:
    plan = json.loads(environment.pop(MPI_PLAN_VARIABLE))
    if not plan["sites"] and not plan["devices"]:
        return environment
    rank, size, local_rank, local_size = (int(environment[name]) for name in _PLACES[family])
    if sites := [Site(*each) for each in plan["sites"]]:
        own = {address.ip for address in own_addresses()} if len(sites) > 1 else set()
        index = next((index for index, site in enumerate(sites) if site.address in own), 0)
        environment |= host_variables(master_for(index, sites), environment)
        environment |= rank_variables(Placement(rank, size, local_rank, local_size))
    if plan["devices"]:
        devices = HostDevices(VisibleDevices(*plan["devices"]), host, environment)
        environment |= devices.variables(local_size)[local_rank]
    return environment


def _become(command: list[str], environment: dict[str, str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        signal.signal(number, signal.SIG_DFL)
    # Open MPI looks in the working folder too.
    program = shutil.which(command[0], path=os.pathsep.join([*os.get_exec_path(environment), os.curdir]))
    os.execvpe(program or command[0], command, environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
