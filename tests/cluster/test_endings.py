"""A command that is told to end gets time to save its work, and nothing of it stays."""

import contextlib
import os
import pty
import shlex
import sys

import pytest

from tests.launch.jobs import DEADLINE_SECONDS, read_until, wait_until

SAVER = (
    "trap 'echo saving; sleep 0.5; echo saving; touch $HOSTNAME; exit' TERM; echo ready; while :; do sleep 0.1; done"
)


def sleepers(site):
    return site.command_lines().count("sleep 600")


def saved(site):
    return sorted(path.name for path in site.storage.iterdir())


@contextlib.contextmanager
def terminal():
    own, device = pty.openpty()
    try:
        yield own, {"stdin": device, "stdout": device, "stderr": device}
    finally:
        os.close(own)
        os.close(device)


def test_nothing_outlives_its_client_its_command_or_a_failed_peer(site):
    site.create("a")
    with site.start("exec", "a", "--all", "--", "sh", "-c", "setsid sleep 600 & sleep 600"):
        wait_until(lambda: sleepers(site) == 4)
    wait_until(lambda: not sleepers(site))

    with terminal() as (_, streams), site.start("exec", "a", "--", "nohup", "sleep", "600", **streams):
        wait_until(lambda: sleepers(site))
    wait_until(lambda: not sleepers(site))

    failed = site.run("exec", "a", "--all", "--", "sh", "-c", '[ "$HOSTNAME" = a-1 ] && exit 5; sleep 600')
    assert failed.returncode == 5 and "on a-1 has failed" in failed.stderr and not sleepers(site)

    left = site.run("exec", "a", "--", "sh", "-c", "setsid sleep 600 &")
    assert left.returncode == 0 and "left running" in left.stderr and not sleepers(site)
    site.output("ssh", "a", "--", "nohup sleep 600 >/dev/null 2>&1 &")
    wait_until(lambda: sleepers(site))


def test_commands_save_their_work_when_the_client_is_killed(site):
    site.create("a")
    with site.start("exec", "a", "--all", "--", "sh", "-c", SAVER) as client:
        read_until(client.stdout.fileno(), b"ready", 2)
    wait_until(lambda: saved(site) == ["a-0", "a-1"])


def test_ctrl_c_waits_for_all_nodes_and_a_second_one_kills(site):
    site.create("a")
    stubborn = "trap 'echo staying' TERM; echo ready; while :; do sleep 600 & wait; done"
    for script, presses in ((SAVER, 1), (stubborn, 2)):
        with (
            terminal() as (keys, streams),
            site.start("exec", "a", "--all", "--", "sh", "-c", script, **streams) as job,
        ):
            read_until(keys, b"ready", 2)
            os.write(keys, b"\x03")
            if presses == 2:
                read_until(keys, b"staying", 2)
                os.write(keys, b"\x03")
            assert job.wait(DEADLINE_SECONDS) == 130
        assert saved(site) == ["a-0", "a-1"] and not sleepers(site)


@pytest.mark.parametrize("redirection", ["", pytest.param("> /dev/null", marks=pytest.mark.slow)])
def test_exec_behind_an_ampersand(site, redirection):
    site.create("a", "--nodes=1")
    line = f"{shlex.quote(sys.executable)} -m halay cluster exec a -- touch ran {redirection} & wait $!"
    with terminal() as (keys, streams):
        os.write(keys, b"typed ahead\n")
        shell = ["setsid", "--wait", "--ctty", "bash", "--norc", "-i", "-c"]
        with site.start(line, launcher=shell, **streams) as process:
            assert process.wait(DEADLINE_SECONDS) == 0
    assert saved(site) == ["ran"]
