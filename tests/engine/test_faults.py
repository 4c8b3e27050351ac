"""Ranks that die, leave, stall or are interrupted. Each test has a job of its own."""

import signal
import subprocess
import sys
import textwrap

import pytest

from tests.launch import jobs
from tests.requirements import require_command

PRELUDE = """
import numpy as np, halay.numpy as hvd
def poll_to_the_end(handle):
    while not hvd.poll(handle):
        time.sleep(0.01)
    hvd.synchronize(handle)
"""
WAITS = {
    "blocking": "hvd.allreduce(np.ones(10), name='w')",
    "asynchronous": "hvd.synchronize(hvd.allreduce_async(np.ones(10), name='w'))",
    "polling": "poll_to_the_end(hvd.allgather_async(np.ones(10), name='w'))",
    "barrier": "hvd.barrier()",
    "join": "hvd.join()",
    "object": "hvd.broadcast_object(None, root_rank=1)",
    "process set": "hvd.add_process_set([0])",
}


def script(code):
    return jobs.python(PRELUDE + textwrap.dedent(code))


def shielded(code):
    """The launcher sees every rank succeed, so the survivors are on their own."""
    return ["sh", "-c", '"$@"; true', "sh", *script(code)]


@pytest.mark.parametrize("wait", WAITS)
def test_a_dead_peer_ends_every_wait(wait):
    code = f"""
        hvd.init()
        if rank == 1:
            if os.fork() == 0:  # A data loader's worker, which outlives its parent.
                time.sleep(60)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(2):
            try:
                {WAITS[wait]}
            except hvd.HorovodInternalError as error:
                print(type(error).__name__, error)
    """
    result = jobs.run("-np", "3", *shielded(code))
    for rank in (0, 2):
        first, second = (line.decode() for line in jobs.output_of(rank, result.stdout))
        for line in (first, second):
            assert line.startswith("HorovodInternalError") and "rank 1 (" in line
            assert line.endswith(f"died while rank {rank} waited for it")


def test_a_peer_that_dies_halfway_through_a_transfer_is_named():
    code = """
        hvd.init()
        if rank == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        data = np.zeros(10_000_000)
        while True:
            hvd.allreduce_(data, name='big')
    """
    result = jobs.run("-np", "2", *shielded(code))
    assert b'allreduce "big": rank 1 (' in result.stderr and b"died while rank 0" in result.stderr


def test_a_death_is_noticed_while_another_peer_is_merely_slow(tmp_path):
    code = f"""
        hvd.init()
        if rank == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        while rank == 2 and not os.path.exists({str(tmp_path / "noticed")!r}):
            time.sleep(0.01)
        try:
            hvd.barrier()
        except hvd.HorovodInternalError as error:
            print(error)
            open({str(tmp_path / "noticed")!r}, 'w')
    """
    (line,) = jobs.output_of(0, jobs.run("-np", "3", *shielded(code)).stdout)
    assert line.startswith(b"barrier: rank 1 (") and b"died" in line


@pytest.mark.parametrize(
    ("before", "message"), [("", "init(): rank 1 ("), ("hvd.init()", 'allreduce "w": rank 1 (')], ids=["init", "later"]
)
def test_a_rank_that_exits_while_others_wait_is_named(before, message):
    result = jobs.run("-np", "2", *script(f"{before}\nif rank == 0:\n    hvd.init()\n    {WAITS['blocking']}"))
    assert result.returncode == 1
    assert message in result.stderr.decode() and "exited" in jobs.last_line(result.stderr)


def test_a_rank_may_exit_the_moment_that_its_last_call_returns():
    code = "hvd.init()\nprint(hvd.allreduce(np.ones(2_000_000), op=hvd.Sum)[-1], flush=True)\nos._exit(0)"
    result = jobs.run("-np", "5", *script(code))
    assert (result.returncode, result.stdout.count(b":5.0\n")) == (0, 5)


@pytest.mark.parametrize("wait", ["init", *WAITS])
def test_ctrl_c_ends_every_wait(wait):
    code = f"""
        try:
            {"pass" if wait == "init" else "hvd.init()"}
            rank and signal.signal(signal.SIGINT, signal.SIG_IGN)
            print('ready')
            rank and time.sleep(60)
            {WAITS.get(wait, "hvd.init()")}
        except KeyboardInterrupt:
            print('interrupted')
    """
    with jobs.started("-np", "2", "--grace-seconds", "60", *script(code)) as job:
        jobs.read_until(job.stdout.fileno(), b"ready", 2)
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(0.2)
        job.send_signal(signal.SIGINT)
        jobs.read_until(job.stdout.fileno(), b"[0]<stdout>:interrupted")


def test_an_interrupted_rank_is_named_and_the_job_can_start_again(tmp_path):
    code = f"""
        hvd.init()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        while rank == 1 and not os.path.exists({str(tmp_path / "interrupted")!r}):
            time.sleep(0.01)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3 * (rank == 0))
            hvd.allreduce(np.ones(1))
        except KeyboardInterrupt:
            open({str(tmp_path / "interrupted")!r}, 'w')
        except hvd.HorovodInternalError as error:
            print(error)
        hvd.shutdown()
        hvd.init()
        print(hvd.allreduce(np.ones(1), op=hvd.Sum))
    """
    error, total = jobs.output_of(1, jobs.run("-np", "2", *script(code)).stdout)
    assert b"rank 0 (" in error and b"was interrupted" in error and total == b"[2.]"


@pytest.mark.parametrize("wait", ["blocking", "asynchronous", pytest.param("polling", marks=pytest.mark.slow)])
@pytest.mark.parametrize("peer", ["time.sleep(60)", "hvd.allreduce_async(np.ones(1), name='other'); time.sleep(60)"])
def test_a_stall_warns_and_then_fails(wait, peer):
    limits = ["--stall-check-warning-time-seconds", "1", "--stall-check-shutdown-time-seconds", "2"]
    code = f"hvd.init()\nif rank == 1:\n    {peer}\n{WAITS[wait]}"
    if "other" in peer:  # Otherwise either rank might reach the limit first.
        code = "rank and os.environ.update(HOROVOD_STALL_CHECK_DISABLE='1')\n" + code
    result = jobs.run("-np", "2", *limits, *script(code))
    lines = [line.decode() for line in jobs.output_of(0, result.stderr, "stderr") if b"has waited" in line]
    assert result.returncode == 1
    assert lines[0].startswith("halay: all") and '"w": rank 0 has waited' in lines[0] and "for rank 1 (" in lines[0]
    assert "--stall-check-shutdown-time-seconds" in lines[-1]


def test_init_names_the_rank_that_does_not_come():
    result = jobs.run("-np", "3", "--start-timeout", "1", *script("rank and time.sleep(60)\nhvd.init()"))
    assert result.returncode == 1
    assert b"for ranks 1, 2 to call it too. Allow more time with --start-timeout" in result.stderr


def test_a_forked_child_knows_its_rank_but_cannot_communicate():
    code = """
        hvd.init()
        handle = hvd.allreduce_async(np.ones(1), name=str(rank))
        if os.fork() == 0:
            for call in (hvd.barrier, handle):
                try:
                    call()
                except RuntimeError as error:
                    print(hvd.rank(), 'forked' in str(error))
            hvd.shutdown()
            sys.exit(0)
        print(os.wait()[1], hvd.allreduce(np.ones(1), op=hvd.Sum))
    """
    assert jobs.output_of(1, jobs.run("-np", "2", *script(code)).stdout) == [b"1 True", b"1 True", b"0 [2.]"]


def test_a_tiny_dev_shm_does_not_matter():
    code = "hvd.init()\nprint(hvd.allreduce_(np.ones(32 << 20, np.float32), op=hvd.Sum).min(), os.listdir('/dev/shm'))"
    isolate = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "sh",
    ]
    require_command([*isolate, "true"], "cannot make a mount namespace")
    result = jobs.run("-np", "2", *script(code), launcher=[*isolate, *jobs.HALAY_RUN])
    assert result.stdout.count(b":2.0 []\n") == 2, result.stderr


def test_too_little_room_for_shared_memory_is_explained():
    code = "import resource, halay.numpy as hvd; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)); hvd.init()"
    result = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert "cannot set up shared memory" in result.stderr and "ulimit" in result.stderr


def test_a_loss_that_the_script_never_saw_is_not_blamed():
    code = """
        hvd.init()
        hvd.allreduce_async(np.ones(1), name=str(rank))
        hvd.barrier()
        time.sleep(0.5 * (rank == 0))
        hvd.shutdown()
        sys.exit(3 * (rank == 0))
    """
    result = jobs.run("-np", "2", *script(code))
    assert result.returncode == 3 and "rank 1" not in jobs.last_line(result.stderr)


def test_a_rank_that_is_slow_to_exit_keeps_its_exit_code():
    code = "import atexit; rank and atexit.register(time.sleep, 3)\n" + PRELUDE
    result = jobs.run("-np", "2", *jobs.python(code + "hvd.init()\nrank and sys.exit(7)\nhvd.barrier()"))
    assert result.returncode == 7
