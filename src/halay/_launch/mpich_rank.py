"""Runs one rank's command under MPICH's mpirun, and ends the job if it fails.

By itself that mpirun overlooks a failure before MPI_Init, and the other ranks would wait there for ever.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

from halay._errors import notice
from halay._launch.blame import describe_status, exit_code
from halay._launch.environment import inherited_environment
from halay._launch.processes import STOP_SIGNALS, survivable_signals
from halay._launch.readiness import cannot_run

# For mpirun to show the last output, and for the peers' own error handlers.
_LAST_WORDS_SECONDS = 0.3


def main(command: list[str]) -> int:
    for number in (*STOP_SIGNALS, *survivable_signals()):  # mpirun signals the whole process group.
        signal.signal(number, lambda number, frame: None)
    host = os.uname().nodename
    try:
        status = subprocess.call(command, env=inherited_environment(), close_fds=False)
        code, text = exit_code(status), f"rank {os.environ.get('PMI_RANK')} ({host}) {describe_status(status)}."
    except OSError as error:
        code, text, _ = cannot_run(error, command[0], host)
    if code:
        notice(text)
        time.sleep(_LAST_WORDS_SECONDS)
        with contextlib.suppress(OSError, KeyError):  # It is closed if the rank has called MPI_Finalize.
            os.write(int(os.environ["PMI_FD"]), f"cmd=abort exitcode={code}\n".encode())
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
