"""Scripts in files of their own, so that reports have a file, a line and a function to name."""

import json
import re
import subprocess
import sys
import textwrap

from tests.launch.jobs import DEADLINE_SECONDS, wait_until

PRELUDE = """\
import ctypes, os, signal, sys, threading, time
import numpy as np, halay.numpy as hvd
def load_batch(): time.sleep(600)
def crunch(seconds=600): return ctypes.PyDLL(None).sleep(seconds)  # Holds the GIL.
def freeze(): os.kill(os.getpid(), signal.SIGSTOP)
def await_file(name):
    while not os.path.exists(os.path.join(os.path.dirname(__file__), name)): time.sleep(0.01)
"""
IN_LOAD_BATCH = 'train.py", line 3, in load_batch'
IN_CRUNCH = 'train.py", line 4, in crunch'
NO_HEARTBEAT = ["--heartbeat-timeout-seconds", "0"]
QUICK_HEARTBEAT = ["--heartbeat-timeout-seconds", "1"]


def script(folder, code):
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(code))
    return [sys.executable, str(folder / "train.py")]


def entries(output):
    """Each indented entry of the reports in `output`, with its stack, by whom it is about. The last one stands."""
    text = re.sub(r"(?m)^\[\d+\]<stderr>:", "", output if isinstance(output, str) else output.decode())
    return dict(re.findall(r"(?m)^  ((?:rank|worker)s? [-\d, ]*\d)\b(.*(?:\n {6}File .*)*)", text))


def status(*flags, prefix=()):
    command = [*prefix, sys.executable, "-m", "halay", "status", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=True).stdout


def jobs_in(folder, prefix=()):
    """Other jobs of this user may be running too."""
    return [
        job for job in json.loads(status("--json", prefix=prefix))["jobs"] if str(folder) in " ".join(job["command"])
    ]


def await_states(folder, states, prefix=()):
    """The one job of this folder, once its ranks are in these states."""
    seen = []

    def has_them():
        seen[:] = jobs_in(folder, prefix)
        return [[rank["state"] for rank in job["ranks"]] for job in seen] == [states]

    try:
        wait_until(has_them)
    except AssertionError:
        raise AssertionError(f"no job with {states} in {seen}") from None
    return seen[0]
