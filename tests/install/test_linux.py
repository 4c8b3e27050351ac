"""The system calls that some builds of Python lack."""

import os
import signal
import subprocess

import pytest

from halay import _linux


@pytest.mark.parametrize("python_has_it", [True, False])
def test_a_file_in_memory(monkeypatch, python_has_it):
    if not python_has_it:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(_linux.memfd_create("halay-test"), "r+b") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:halay-test (deleted)"
        assert not os.get_inheritable(file.fileno())
    with pytest.raises(OSError, match="Invalid argument"):
        _linux.memfd_create("long" * 100)


def test_a_signal_reaches_a_process_until_it_has_ended():
    with subprocess.Popen(["sleep", "60"]) as process:
        pidfd = _linux.pidfd_open(process.pid)
        _linux.pidfd_send_signal(pidfd, signal.SIGTERM)
    assert process.returncode == -signal.SIGTERM
    assert not os.get_inheritable(pidfd)
    with pytest.raises(ProcessLookupError):
        _linux.pidfd_send_signal(pidfd, signal.SIGTERM)
    os.close(pidfd)
