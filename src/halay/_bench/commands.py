"""Runs commands whose whole length is the measurement."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from halay._bench.job import JobFailure, end_launcher, failure_with_log


def run_to_end(
    name: str, commands: Sequence[Sequence[str]], environment: Mapping[str, str], timeout: float
) -> tuple[float, float, str]:
    """Runs them all at once. Returns the monotonic clock at their start and end, and what they printed."""
    with tempfile.NamedTemporaryFile(prefix="halay-bench-") as log, contextlib.ExitStack() as stack:
        began, processes, output = time.monotonic(), [], b""
        for command in commands:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, process_group=0
            )
            stack.callback(end_launcher, process)
            stack.callback(process.terminate)
            processes.append(process)
        for process in processes:
            try:
                output += process.communicate(timeout=began + timeout - time.monotonic())[0]
            except subprocess.TimeoutExpired:
                raise JobFailure(f"{name} took over {timeout:g} s (raise --timeout if it is just slow)") from None
            if process.returncode:
                raise failure_with_log(f"{name} exited with code {process.returncode}", Path(log.name))
        return began, time.monotonic(), output.decode(errors="replace")
