"""However a job ends, no process is left."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.launch.jobs import (
    DEADLINE_SECONDS,
    HALAY_RUN,
    last_line,
    living,
    output_of,
    python,
    read_until,
    started,
    wait_until,
)

# Each rank has a child, a grandchild in a session of its own, and an orphan. None of them heeds a signal.
FAMILY = """
trap '' INT TERM HUP
sh -c 'setsid sleep 600 & wait' &
(setsid sleep 600 &)
[ $HOROVOD_RANK = 1 ] || read line
[ $HOROVOD_RANK = 0 ] || while [ ! -e finish ]; do sleep 0.05; done
"""


@contextlib.contextmanager
def family(folder):
    with started("-np", "2", "--grace-seconds", "0.2", "sh", "-c", FAMILY, stdin=subprocess.PIPE, cwd=folder) as job:
        everyone = []

        def all_born():
            everyone[:] = psutil.Process(job.pid).children(recursive=True)
            with contextlib.suppress(psutil.NoSuchProcess):
                return sum(each.cmdline() == ["sleep", "600"] for each in everyone) == 4

        wait_until(all_born)
        try:
            yield job, everyone
        finally:
            for process in living(everyone):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_stopped_launcher_returns_only_when_every_process_has_ended(tmp_path, name):
    with family(tmp_path) as (job, everyone):
        os.killpg(job.pid, signal.Signals[name])
        assert job.wait(DEADLINE_SECONDS) == 128 + signal.Signals[name]
        assert living(everyone) == []
        assert job.stderr.read().decode().endswith(f"halay: stopped by {name}.\n")


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_launcher_leaves_no_process(tmp_path, kill):
    with family(tmp_path) as (job, everyone):
        kill(job.pid, signal.SIGKILL)
        wait_until(lambda: not living(everyone))


def test_a_normal_end_leaves_no_process(tmp_path):
    with family(tmp_path) as (job, everyone):
        (tmp_path / "finish").touch()
        assert job.communicate(b"\n", timeout=DEADLINE_SECONDS) == (b"", b"")
        assert (job.returncode, living(everyone)) == (0, [])


@pytest.mark.parametrize(
    ("number", "code", "message"),
    [(signal.SIGKILL, 1, "was killed by SIGKILL"), (signal.SIGTERM, 143, "received SIGTERM")],
)
def test_the_end_of_the_agent_is_the_end_of_the_job(tmp_path, number, code, message):
    with family(tmp_path) as (job, everyone):
        (agent,) = psutil.Process(job.pid).children()
        agent.send_signal(number)
        _, stderr = job.communicate(timeout=DEADLINE_SECONDS)
        assert (job.returncode, living(everyone)) == (code, [])
        assert message in last_line(stderr)


COUNTING = """
try:
    print("ready")
    time.sleep(600)
except KeyboardInterrupt:
    print("interrupted")
    time.sleep(float(sys.argv[1]))
    print("saved")
"""


def test_sigint_reaches_each_rank_once_and_lets_it_finish():
    with started("-np", "2", "--grace-seconds", "60", *python(COUNTING), "0.3") as job:
        read_until(job.stdout.fileno(), b"ready\n", 2)
        os.kill(job.pid, signal.SIGINT)  # As `timeout` does.
        os.killpg(job.pid, signal.SIGINT)
        stdout, stderr = job.communicate(timeout=DEADLINE_SECONDS)
    assert output_of(0, stdout) == output_of(1, stdout) == [b"interrupted", b"saved"]
    assert (job.returncode, stderr) == (130, b"halay: stopped by SIGINT.\n")


def test_a_second_ctrl_c_does_not_wait():
    with started("-np", "2", "--grace-seconds", "600", *python(COUNTING), "600") as job:
        read_until(job.stdout.fileno(), b"ready\n", 2)
        job.send_signal(signal.SIGINT)
        read_until(job.stdout.fileno(), b"interrupted\n", 2)
        time.sleep(0.6)
        job.send_signal(signal.SIGINT)
        assert job.wait(DEADLINE_SECONDS) == 130


def test_a_stalled_reader_cannot_hold_up_a_stop():
    with started("-np", "2", "--grace-seconds", "0.1", "yes", stderr=subprocess.STDOUT) as job:
        job.stdout.read(1)
        job.terminate()
        assert job.wait(DEADLINE_SECONDS) == 143


def test_nohup_is_respected_and_user_signals_are_passed_on():
    code = "signal.signal(signal.SIGUSR1, lambda *_: os._exit(5)); print('ready'); time.sleep(600)"
    with started("-np", "1", *python(code), launcher=["nohup", *HALAY_RUN]) as job:
        read_until(job.stdout.fileno(), b"ready\n")
        job.send_signal(signal.SIGHUP)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(DEADLINE_SECONDS) == 5


def test_suspending_the_launcher_suspends_the_ranks():
    with started("-np", "2", "sh", "-c", "echo ready; exec sleep 600") as job:
        read_until(job.stdout.fileno(), b"ready\n", 2)
        launcher = psutil.Process(job.pid)
        watched = [launcher, *launcher.children()[0].children()]
        job.send_signal(signal.SIGTSTP)
        wait_until(lambda: [each.status() for each in watched] == [psutil.STATUS_STOPPED] * 3)
        job.send_signal(signal.SIGCONT)
        wait_until(lambda: psutil.STATUS_STOPPED not in [each.status() for each in watched])
