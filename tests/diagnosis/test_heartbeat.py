"""Frozen ranks end a job, or leave it if it is elastic. Nothing else is taken for frozen."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from halay._diagnosis import pulse
from halay._diagnosis.sockets import Peer, connect, listen
from tests.diagnosis.scripts import QUICK_HEARTBEAT, await_states, jobs_in, script
from tests.elastic.jobs import elastic_job
from tests.launch import jobs
from tests.launch.remote import run_on

# The last rank freezes. Rank 0 waits for it in the set of all, and any others in a set without rank 0.
FREEZES = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hvd.init()
    rank, last = hvd.rank(), hvd.size() - 1
    others = hvd.add_process_set(range(1, hvd.size()))
    hvd.barrier()
    rank == last and freeze()
    try:
        hvd.barrier(others if rank else hvd.global_process_set)
    except hvd.HorovodInternalError as error:
        print(error, flush=True)
        sys.exit(1)
"""
TRAINS = """
    import json
    hvd.init()
    @hvd.elastic.run
    def train(state):
        print(json.dumps({'size': hvd.size(), 'pid': os.getpid()}))
        while not hvd.allreduce(np.array(float(os.path.exists(__file__ + '.done'))), op=hvd.Sum):
            time.sleep(0.01)
            state.commit()
    train(hvd.elastic.ObjectState(step=0))
"""


def test_a_frozen_rank_ends_the_job_with_the_reason(tmp_path):
    wrapper = ["sh", "-c", '"$@"; exit', "sh"]
    result = jobs.run("-np", "3", *QUICK_HEARTBEAT, *wrapper, *script(tmp_path, FREEZES))
    host = os.uname().nodename
    for rank in (0, 1):
        (line,) = jobs.output_of(rank, result.stdout)
        assert line.decode().startswith(f"barrier: rank 2 ({host}) was frozen while rank {rank} waited")
    assert result.returncode == 128 + signal.SIGKILL
    assert jobs.last_line(result.stderr).startswith(f"halay: rank 2 ({host}) was frozen for 1 s. To pause")


def test_a_rank_that_freezes_before_it_imports_halay_is_noticed():
    result = jobs.run("-np", "1", *QUICK_HEARTBEAT, "sh", "-c", "kill -STOP $$")
    assert "was frozen for 1 s" in jobs.last_line(result.stderr)


@pytest.mark.slow
def test_a_frozen_rank_is_named_on_other_hosts(cluster, tmp_path):
    result = run_on(cluster, "-H", "node1.test:2,node2.test:1", *QUICK_HEARTBEAT, *script(tmp_path, FREEZES))
    assert result.stdout.count(b"rank 2 (node2.test) was frozen while") == 2
    assert jobs.last_line(result.stderr).startswith("halay: rank 2 (node2.test) was frozen for 1 s")


def test_neither_a_busy_rank_nor_ctrl_z_is_taken_for_frozen(tmp_path):
    code = """
        hvd.init()
        print('ready')
        await_file('go')
        print(crunch(3) if hvd.rank() else 0)  # What is left of a sleep that a signal has cut short.
        hvd.barrier()
    """
    flags = ["--heartbeat-timeout-seconds", "0.4", "--stall-check-warning-time-seconds", "0.2"]
    with jobs.started("-np", "2", *flags, *script(tmp_path, code)) as job:
        jobs.read_until(job.stdout.fileno(), b"ready\n", 2)
        job.send_signal(signal.SIGTSTP)
        await_states(tmp_path, ["suspended"] * 2)
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(1)
        (tmp_path / "go").touch()
        job.send_signal(signal.SIGCONT)
        output, errors = job.communicate(timeout=jobs.DEADLINE_SECONDS)
    assert (job.returncode, output.count(b":0\n")) == (0, 2), errors


def test_silence_counts_only_while_the_process_could_not_run():
    with (
        jobs.started(launcher=[sys.executable, "-c", "while True: pass"]) as process,
        listen(name := f"halay-test-{os.getpid()}"),
    ):
        silent = pulse.Pulse(Peer(connect(name).socket, process.pid))
        jobs.wait_until(lambda: psutil.Process(process.pid).cpu_times().user > 0.2)
        silent.tick()
        assert silent.silent_ticks == 0
        process.send_signal(signal.SIGSTOP)
        jobs.wait_until(lambda: pulse.is_stopped(process.pid))
        silent.tick()
        silent.tick()
        assert silent.silent_ticks == 2
        silent.close()


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    yield


@contextlib.contextmanager
def in_freezer(process):
    """In a cgroup of version 1, not even SIGKILL takes effect."""
    group = Path(f"/sys/fs/cgroup/freezer/halay-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup with a freezer: {error}")
    try:
        (group / "cgroup.procs").write_text(str(process.pid))
        (group / "freezer.state").write_text("FROZEN")
        yield
    finally:
        (group / "freezer.state").write_text("THAWED")
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        jobs.wait_until(lambda: not (group / "tasks").read_text())
        group.rmdir()


@pytest.mark.parametrize("freezing", [stopped, in_freezer])
def test_an_elastic_job_drops_a_frozen_worker(tmp_path, freezing):
    with elastic_job("-np", 3, "--min-np", 2, "-H", "localhost:3", *QUICK_HEARTBEAT, *script(tmp_path, TRAINS)) as job:
        victim = job.process_of(0)
        job.process_of(1), job.process_of(2)
        with freezing(victim):
            job.wait_for(r"worker 0 .*was frozen for 1 s")
            job.event(worker=1, size=2)
            (shown,) = jobs_in(tmp_path)
            assert [rank["worker"] for rank in shown["ranks"][:2]] in ([1, 2], [2, 1])
        jobs.wait_until(lambda: not jobs.living([victim]))
        (tmp_path / "train.py.done").touch()
        assert job.wait() == 0


def test_a_bad_limit_is_refused_before_the_start():
    result = jobs.run("-np", "1", "true", env=jobs.clean_environment(HALAY_HEARTBEAT_TIMEOUT_SECONDS="soon"))
    assert result.returncode == 2 and b"HALAY_HEARTBEAT_TIMEOUT_SECONDS is 'soon'" in result.stderr
