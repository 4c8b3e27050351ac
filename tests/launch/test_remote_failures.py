"""However a job on several hosts ends, the cause is named and no process is left on any of them."""

import os
import pty
import signal
import subprocess
import time

import psutil
import pytest

from halay._launch.heartbeat import SILENCE_SECONDS
from tests.launch.jobs import (
    DEADLINE_SECONDS,
    HALAY_RUN,
    last_line,
    output_of,
    python,
    read_until,
    started,
    wait_until,
)
from tests.launch.remote import FAMILY, THREE, everywhere, matching, run_on, running_on, wait_until_empty

# The promise is 5 s. The rest is for a machine that is busy with other tests.
ENDS_WITHIN_SECONDS = 10


def family(cluster, *flags):
    return running_on(cluster, "-H", THREE, "--grace-seconds", "0.2", *flags, "sh", "-c", FAMILY, ranks=3)


def verdict(job):
    _, stderr = job.communicate(timeout=DEADLINE_SECONDS)
    return job.returncode, stderr.decode()


def test_one_failure_ends_every_host(cluster):
    script = f"[ $HOROVOD_RANK = 2 ] && sleep 0.3 && echo the cause >&2 && exit 7\n{FAMILY}"
    result = run_on(cluster, "-H", THREE, "sh", "-c", script)
    assert result.stderr.decode().endswith("    the cause\nhalay: rank 2 (node3.test) exited with code 7.\n")
    assert (result.returncode, everywhere(cluster)) == (7, [])


def test_blame_follows_the_losses_from_host_to_host(cluster):
    """Rank 0 fails first, for the loss of rank 1, which has lost rank 2. Both outlast the time that others get."""
    code = """
    from halay._config import read_settings
    from halay._control.client import report_loss
    if rank < 2:
        report_loss(read_settings(), rank + 1)
    print("ready")
    if rank == 0:
        sys.stdin.read()
        open("failed", "w")
    while not os.path.exists("failed"):
        time.sleep(0.01)
    time.sleep(rank * 1.3)
    sys.exit(5 + rank)
    """
    folder = cluster.run(["mktemp", "--directory", "--tmpdir=/run"]).strip()
    options = {"ranks": 3, "stdin": subprocess.PIPE, "before": ["env", f"--chdir={folder}"]}
    with running_on(cluster, "-H", THREE, *python(code), **options) as job:
        assert verdict(job) == (7, "halay: rank 2 (node3.test) exited with code 7.\n")


def test_a_rank_that_exits_before_init_is_named_on_other_hosts(cluster):
    result = run_on(cluster, "-H", "node1.test,node2.test", *python("import halay.numpy as h; rank or h.init()"))
    assert "rank 1 (node2.test) exited with code 0 while rank 0 waited" in last_line(result.stderr)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_stopped_launcher_returns_only_when_every_host_is_clear(cluster, name):
    with family(cluster) as job:
        job.send_signal(signal.Signals[name])
        assert verdict(job) == (128 + signal.Signals[name], f"halay: stopped by {name}.\n")
        assert everywhere(cluster) == []


def test_signals_reach_the_ranks_of_every_host(cluster):
    script = "trap 'echo user' USR1; trap 'echo saved; exit' INT; echo ready; while :; do sleep 0.05; done"
    with running_on(cluster, "-H", THREE, "--grace-seconds", "60", "sh", "-c", script, ranks=3) as job:
        job.send_signal(signal.SIGUSR1)
        read_until(job.stdout.fileno(), b"user\n", 3)
        job.send_signal(signal.SIGINT)
        read_until(job.stdout.fileno(), b"saved\n", 3)


def test_ctrl_c_while_a_host_is_being_called(cluster, tmp_path):
    cluster.cut("node2.test")
    with started("-H", THREE, "touch", "ran", launcher=[*cluster.prefix(), *HALAY_RUN], cwd=tmp_path) as job:
        wait_until(lambda: cluster.processes("node1.test"))
        job.send_signal(signal.SIGINT)
        assert verdict(job) == (130, "halay: stopped by SIGINT.\n")
    wait_until_empty(cluster)
    assert os.listdir(tmp_path) == []


def test_a_killed_launcher_leaves_nothing(cluster):
    with family(cluster) as job:
        job.kill()
        began = time.monotonic()
        wait_until_empty(cluster)
        assert time.monotonic() - began < ENDS_WITHIN_SECONDS


@pytest.mark.parametrize(
    ("host", "text", "which", "message"),
    [
        (None, "node2.test exec", 0, "lost node2.test: ssh was killed by SIGKILL"),
        (None, "switchboard", 0, "was killed by SIGKILL"),
        ("node2.test", "guardian", 1, "lost node2.test: ssh exited with code 1.\n    the agent was killed by SIGKILL"),
        ("node2.test", "guardian", 0, "lost node2.test"),
    ],
    ids=["ssh client", "switchboard", "agent", "guardian"],
)
def test_a_killed_part_ends_the_job(cluster, host, text, which, message):
    with family(cluster) as job:
        matching(cluster, host, text)[which].kill()
        began = time.monotonic()
        code, said = verdict(job)
        wait_until_empty(cluster)
        assert time.monotonic() - began < ENDS_WITHIN_SECONDS
    assert code == 1
    assert message in said


def test_an_agent_that_is_told_to_stop_ends_the_job(cluster):
    with family(cluster) as job:
        matching(cluster, "node2.test", "guardian")[1].terminate()
        assert verdict(job) == (143, "halay: the job's agent on node2.test received SIGTERM.\n")
        assert everywhere(cluster) == []


def test_a_cut_link_ends_the_ranks_on_both_sides(cluster):
    with family(cluster) as job:
        cluster.cut("node2.test")
        began = time.monotonic()
        wait_until(lambda: not matching(cluster, "node2.test", "sleep"))
        assert time.monotonic() - began < ENDS_WITHIN_SECONDS
        code, said = verdict(job)
        wait_until_empty(cluster)
    assert code == 1
    assert said.startswith("halay: lost node2.test: it has been silent for 3 s.")


@pytest.mark.slow
def test_a_longer_outage_can_be_allowed(cluster):
    flags = ["-H", THREE, "--gloo-timeout-seconds", "60"]
    with running_on(cluster, *flags, "sh", "-c", "echo ready; exec sleep 12", ranks=3) as job:
        cluster.cut("node2.test")
        time.sleep(SILENCE_SECONDS + 2)
        cluster.heal()
        assert verdict(job) == (0, "")


@pytest.mark.slow
def test_neither_a_stalled_reader_nor_ctrl_z_is_taken_for_death(cluster, tmp_path):
    code = """
    print("ready")
    while not os.path.exists("go"):
        time.sleep(0.01)
    for n in range(10_000):
        os.write(1, b"%999d\\n" % n)
    open("done", "w")
    """
    with running_on(cluster, "-H", "node1.test,node2.test", *python(code), ranks=2, cwd=tmp_path) as job:
        (tmp_path / "go").touch()
        first = job.stdout.read(1)
        time.sleep(0.5)
        assert not (tmp_path / "done").exists()
        paused = [matching(cluster, None, "halay run")[0], *matching(cluster, "node2.test", "range(10_000)")]
        job.send_signal(signal.SIGTSTP)
        wait_until(lambda: [each.status() for each in paused] == [psutil.STATUS_STOPPED] * 2)
        time.sleep(SILENCE_SECONDS + 1)
        job.send_signal(signal.SIGCONT)
        rest, stderr = job.communicate(timeout=DEADLINE_SECONDS)
    assert (job.returncode, stderr) == (0, b"")
    for rank in range(2):
        assert [int(line) for line in output_of(rank, first + rest)] == list(range(10_000))


def test_a_failure_ends_the_other_hosts_even_if_nobody_reads_the_output(cluster):
    script = "echo ready; [ $HOROVOD_RANK = 1 ] || read line; exec yes"
    with running_on(cluster, "-H", "node1.test,node2.test", "sh", "-c", script, ranks=1, stdin=subprocess.PIPE) as job:
        job.stdin.write(b"\n")
        wait_until(lambda: [each for each in cluster.processes("node1.test") if each.name() == "yes"])
        time.sleep(0.5)
        matching(cluster, "node1.test", "yes")[0].kill()
        wait_until(lambda: not matching(cluster, "node2.test", "yes"))


@pytest.mark.slow
def test_a_pause_of_every_process_is_not_taken_for_death(cluster):
    """As when a scheduler suspends the job, or a virtual machine is paused."""
    with running_on(cluster, "-H", THREE, "sh", "-c", "echo ready; exec sleep 7", ranks=3) as job:
        everyone = everywhere(cluster)
        for number, seconds in ((signal.SIGSTOP, SILENCE_SECONDS + 2), (signal.SIGCONT, 0)):
            for process in everyone:
                process.send_signal(number)
            time.sleep(seconds)
        assert verdict(job) == (0, "")


def test_a_remote_rank_0_has_the_keyboard_only_in_the_foreground(cluster):
    keyboard, terminal = pty.openpty()
    shell = '"$@"; echo paused; sleep 1; read line; echo "shell got $line"; fg'
    launcher = [*cluster.prefix(), "setsid", "--ctty", "--wait", "bash", "-mc", shell, "bash", *HALAY_RUN]
    code = "for _ in 'ab': print('rank got', input('name? '))"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    try:
        with started("-H", "node1.test", *python(code), launcher=launcher, **streams) as job:
            for awaited, typed in [
                (b"name? ", b"Ada\n"),
                (b"rank got Ada", b"\x1a"),
                (b"paused", b"Bob\n"),
                (b"shell got Bob", b"Cy\n"),
                (b"rank got Cy", b""),
            ]:
                read_until(keyboard, awaited)
                os.write(keyboard, typed)
            assert job.wait(DEADLINE_SECONDS) == 0
    finally:
        os.close(keyboard)
        os.close(terminal)
