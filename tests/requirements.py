"""What a test needs from the machine. A developer who lacks it gets a skip; CI gets a failure."""

import os
import shutil
import subprocess

import pytest


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_programs(*names):
    for name in names:
        if shutil.which(name) is None:
            unavailable(f"{name} is not installed")


def require_command(command, reason):
    require_programs(command[0])
    if subprocess.run(command, capture_output=True).returncode:
        unavailable(reason)
