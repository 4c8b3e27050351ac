"""A rank fails: the rest end, and the cause is what the user sees last."""

import os
import re
import signal
import subprocess
import time

import psutil
import pytest

from tests.launch.jobs import (
    DEADLINE_SECONDS,
    HALAY_RUN,
    clean_environment,
    last_line,
    living,
    output_of,
    python,
    read_until,
    run,
    started,
    wait_until,
)


def with_halay(code):
    return python(f"if True:\n    import numpy, halay.numpy as hvd\n{code}")


def test_the_traceback_of_the_first_failure_comes_last(tmp_path):
    code = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("noise from a bystander"))
    if rank == 1:
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.01)
        raise ValueError("the cause")
    open(sys.argv[1], "w")
    time.sleep(600)
    """
    result = run("-np", "2", *python(code), "ready", cwd=tmp_path)
    *earlier, error, verdict = result.stderr.decode().splitlines()
    assert result.returncode == 1
    assert "[0]<stderr>:noise from a bystander" in earlier
    assert error == "    ValueError: the cause"
    assert re.fullmatch(r"halay: rank 1 \(.+\) exited with code 1\.", verdict)


def test_stubborn_ranks_end_within_two_seconds_even_if_nobody_reads_the_output():
    code = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("ready", os.getpid(), file=sys.stderr)
    if rank == 0:
        sys.stdin.read(1)
        while True:
            print("x" * 1000)
    time.sleep(600)
    """
    with started("-np", "2", *python(code), stdin=subprocess.PIPE) as job:
        ready = read_until(job.stderr.fileno(), b"\n", 2)
        ranks = [psutil.Process(int(output_of(rank, ready, "stderr")[0].split()[1])) for rank in range(2)]
        job.stdin.write(b"x")
        job.stdout.read(1)
        ranks[1].kill()
        began = time.monotonic()
        wait_until(lambda: not living(ranks))
        assert time.monotonic() - began < 2
        _, stderr = job.communicate(timeout=DEADLINE_SECONDS)
    assert job.returncode == 128 + signal.SIGKILL
    assert re.search(r"rank 1 .* was killed by SIGKILL", last_line(stderr))


@pytest.mark.parametrize("lingering", [0, 0.9], ids=["prompt", "slower than its peer"])
def test_exit_7_while_a_peer_waits_in_a_collective(lingering):
    code = f"""
    hvd.init()
    if rank == 1:
        if {lingering}:
            hvd.shutdown()
            time.sleep({lingering})
            os._exit(7)
        sys.exit(7)
    hvd.allreduce(numpy.ones(1))
    """
    result = run("-np", "2", *with_halay(code))
    assert b"HorovodInternalError" in result.stderr
    assert re.fullmatch(r"halay: rank 1 \(.+\) exited with code 7\.", last_line(result.stderr))
    assert result.returncode == 7


@pytest.mark.parametrize("first_step", ["pass", "hvd.init()"], ids=["in init", "in a collective"])
def test_a_rank_that_exits_0_while_others_wait_is_named(first_step):
    code = f"""
    {first_step}
    if rank == 0:
        hvd.init()
        hvd.allreduce(numpy.ones(1))
    """
    result = run("-np", "2", *with_halay(code))
    assert result.returncode == 1
    assert re.search(r"rank 1 .* exited with code 0 while rank 0 waited for it", last_line(result.stderr))


def test_peers_get_to_run_their_own_error_handlers():
    code = """
    hvd.init()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        hvd.allreduce(numpy.ones(1))
    except RuntimeError:
        print("saved")
    """
    result = run("-np", "2", *with_halay(code))
    assert output_of(0, result.stdout) == [b"saved"]
    assert result.returncode == 128 + signal.SIGKILL


def test_start_timeout_names_the_missing_rank():
    result = run("-np", "2", "--start-timeout", "0.3", *with_halay("    time.sleep(600 * rank); hvd.init()"))
    assert result.returncode == 1
    assert b"for rank 1" in result.stderr


@pytest.mark.parametrize(
    ("program", "code", "advice"),
    [
        ("no-such-program", 127, "Check its spelling"),
        ("train.py", 127, "python train.py"),
        ("./train.py", 126, "python ./train.py"),
        ("python train.py", 127, "separate words"),
        ("/", 126, "executable"),
    ],
)
def test_a_command_that_cannot_run_is_explained_once(tmp_path, program, code, advice):
    (tmp_path / "train.py").touch()
    result = run("-np", "2", program, cwd=tmp_path)
    (line,) = result.stderr.decode().splitlines()
    assert result.returncode == code
    assert f"cannot run {program!r}" in line
    assert advice in line


def test_a_job_leaves_no_file(tmp_path):
    environment = clean_environment(HOME=str(tmp_path), TMPDIR=str(tmp_path), XDG_RUNTIME_DIR=str(tmp_path))
    code = """
    from multiprocessing import shared_memory
    print(shared_memory.SharedMemory(create=True, size=1).name)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    (name,) = output_of(0, run("-np", "1", *python(code), cwd=tmp_path, env=environment).stdout)
    assert not os.path.exists(b"/dev/shm/" + name)
    assert os.listdir(tmp_path) == []


def test_a_launcher_that_cannot_start_its_agent_says_why():
    """It has inherited nearly all the descriptors that it may have."""
    inherit = 'ulimit -n 64 && for n in {3..60}; do eval "exec $n</dev/null"; done && exec "$@"'
    command = ["bash", "-c", inherit, "bash", *HALAY_RUN, "-np", "2", "true"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert result.returncode == 2
    assert result.stderr.startswith("halay: cannot start the job's agent: Too many open files.")
