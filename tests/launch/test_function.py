import importlib
import inspect
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import halay
from halay._launch import run_command
from tests.launch.jobs import DEADLINE_SECONDS, living, read_until, started


def test_results_come_in_rank_order_and_output_reaches_a_replaced_stdout(capsys):
    def work(base, *, step):
        import numpy

        import halay.numpy as hvd

        hvd.init()
        print("caf\N{LATIN SMALL LETTER E WITH ACUTE}")
        return base + step * hvd.rank(), hvd.allreduce(numpy.ones(1), op=hvd.Sum).item()

    assert halay.run(work, (10,), {"step": 2}, num_proc=3) == [(10, 3), (12, 3), (14, 3)]
    assert "[2]<stdout>:caf\N{LATIN SMALL LETTER E WITH ACUTE}\n" in capsys.readouterr().out


def test_large_values_from_another_thread_leave_no_descriptor_open():
    data = os.urandom(20_000_000)
    before = psutil.Process().num_fds()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(halay.run, lambda: data[::-1], np=2).result() == [data[::-1]] * 2
    assert psutil.Process().num_fds() <= before


def test_ranks_import_from_the_callers_path(tmp_path, monkeypatch):
    (tmp_path / "beside_the_script.py").write_text("def nothing(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    handler = signal.getsignal(signal.SIGINT)
    assert halay.run(importlib.import_module("beside_the_script").nothing) == [None]
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_failure_raises_with_the_ranks_traceback():
    def work():
        if os.environ["HOROVOD_RANK"] == "1":
            raise KeyError("the cause")
        time.sleep(600)

    with pytest.raises(RuntimeError, match=r"(?s)KeyError: 'the cause'.*rank 1 .* exited with code 1"):
        halay.run(work, np=2)


def test_a_rank_that_exits_without_a_result_is_named():
    with pytest.raises(RuntimeError, match="rank 0 exited with code 0 before the function returned"):
        halay.run(sys.exit)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"np": 2, "min_np": 3}, ValueError, "--min-np is 3"),
        ({"min_np": 1, "cooldown_range": (2, 1)}, ValueError, "the least and the most"),
        ({"use_mpi": True, "use_gloo": True}, ValueError, "exclude each other"),
        ({"num_proc": 0}, ValueError, "num_proc takes a whole number"),
        ({"np": 3, "hosts": "localhost:2"}, ValueError, "only 2 slots"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        halay.run(print, **options)


def test_the_signature_is_horovods():
    assert " ".join(inspect.signature(halay.run).parameters) == (
        "func args kwargs num_proc min_num_proc max_num_proc slots reset_limit cooldown_range hosts hostfile "
        "host_discovery_script start_timeout ssh_port ssh_identity_file disable_cache output_filename "
        "verbose use_gloo use_mpi mpi_args network_interface network_interfaces executable np min_np max_np"
    )


def test_ctrl_c_ends_the_ranks_and_then_interrupts_the_caller():
    code = """if True:
    import halay, signal, sys, time
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        halay.run(lambda: (print("ready"), time.sleep(600)), np=2)
    except KeyboardInterrupt:
        sys.exit(42)
    """
    with started("-c", code, launcher=[sys.executable]) as job:
        read_until(job.stdout.fileno(), b"ready\n", 2)
        everyone = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(signal.SIGINT)
        assert (job.wait(DEADLINE_SECONDS), living(everyone)) == (42, [])


def test_run_command_returns_the_jobs_code():
    assert run_command(["sh", "-c", "exit $HOROVOD_SIZE"], 3) == 3
