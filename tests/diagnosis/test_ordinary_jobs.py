"""The heartbeat runs in every job, and must not disturb what a healthy script does."""

import contextlib
import os
import socket
import threading

import pytest

from halay._diagnosis import desk, pulse
from halay._diagnosis.sockets import desk_name, listen
from tests.diagnosis.scripts import NO_HEARTBEAT, await_states, jobs_in, script, status
from tests.diagnosis.test_other_launchers import tasks
from tests.launch import jobs

HASTY = ["--heartbeat-timeout-seconds", "0.4"]


def test_a_rank_may_exec_while_a_forked_child_lives(tmp_path):
    code = """
        hvd.init()
        time.sleep(0.5)  # The agent has connected by now.
        os.fork() or load_batch()
        os.execvp('sleep', ['sleep', '1.5'])
    """
    result = jobs.run("-np", "1", *HASTY, *script(tmp_path, code))
    assert result.returncode == 0, result.stderr


def test_a_script_that_closes_all_descriptors_keeps_those_it_opens_and_is_still_watched(tmp_path):
    code = """
        time.sleep(0.5)
        os.closerange(3, 1000)
        files = [open(f'{__file__}.{number}', 'wb', buffering=0) for number in range(10)]
        def write():
            for file in files:
                file.write(b'x')
        write()
        if not os.fork():
            write()
            os._exit(0)
        os.wait()
        hvd.init()
        crunch(1) or write()
        hvd.rank() and await_file('go')
        hvd.rank() and freeze()
        hvd.barrier()
    """
    with jobs.started("-np", "2", *HASTY, *script(tmp_path, code)) as job:
        await_states(tmp_path, ["waiting", "running"])
        assert {path.read_bytes() for path in tmp_path.glob("train.py.*")} == {b"xxx"}
        (tmp_path / "go").touch()
        _, errors = job.communicate(timeout=jobs.DEADLINE_SECONDS)
    assert b"Exception in thread" not in errors and b"ignored" not in errors
    assert jobs.last_line(errors).startswith("halay: rank 1 (") and "was frozen" in jobs.last_line(errors)


def test_a_dump_leaves_alone_a_file_that_took_its_descriptor(tmp_path):
    code = """
        import contextlib
        file = open(__file__ + '.log', 'wb', buffering=0)
        file.write(b'results')
        for number in os.listdir('/proc/self/fd'):
            with contextlib.suppress(OSError):
                'memfd:stacks' in os.readlink(f'/proc/self/fd/{number}') and os.dup2(file.fileno(), int(number))
        print('ready', flush=True)
        crunch()
    """
    with jobs.started("-np", "1", *script(tmp_path, code)) as job:
        jobs.read_until(job.stdout.fileno(), b"ready")
        await_states(tmp_path, ["busy"])
    assert (tmp_path / "train.py.log").read_bytes() == b"results"


def test_a_script_may_join_every_thread_and_wait_for_a_signal(tmp_path):
    code = """
        hvd.init()
        if hvd.rank():  # Rank 0 holds the rendezvous.
            for thread in threading.enumerate()[1:]:
                thread.join()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            os.kill(os.getpid(), signal.SIGUSR1)
            signal.sigwait([signal.SIGUSR1])
        hvd.barrier()
    """
    with tasks(tmp_path, code, 2, OMP_NUM_THREADS="1") as ranks:
        assert [rank.wait(jobs.DEADLINE_SECONDS) for rank in ranks] == [0, 0]


def test_a_spawned_child_that_imports_halay_is_no_job(tmp_path):
    code = """
        import subprocess
        if sys.argv[1:]:
            print('ready', flush=True)
            sys.exit(sys.stdin.read())
        hvd.init()
        child = subprocess.Popen([sys.executable, __file__, 'loader'], stdin=subprocess.PIPE)
        load_batch()
    """
    with tasks(tmp_path, code, 1) as (rank,):
        jobs.read_until(rank.stdout.fileno(), b"ready")
        assert [[each["pid"] for each in job["ranks"]] for job in jobs_in(tmp_path)] == [[rank.pid]]


@pytest.mark.slow
def test_a_rank_without_a_free_descriptor_is_not_frozen(tmp_path):
    code = """
        import contextlib, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while os.dup(1):
                pass
        print('ready', flush=True)
        load_batch()
    """
    with jobs.started("-np", "1", *HASTY, *script(tmp_path, code)) as job:
        jobs.read_until(job.stdout.fileno(), b"ready")
        assert [rank["state"] for job in jobs_in(tmp_path) for rank in job["ranks"]] == ["busy"]
        assert "has run out of file descriptors" in status()


def test_questions_that_piled_up_do_not_take_the_scripts_descriptors(tmp_path):
    code = """
        from halay._diagnosis.presence import presence
        from halay._diagnosis.sockets import connect
        name, count = presence.address.voice, lambda: len(os.listdir('/proc/self/fd'))
        before = count()
        if not (child := os.fork()):
            os.kill(os.getppid(), signal.SIGSTOP)
            callers = [connect(name) for _ in range(50)]
            os.kill(os.getppid(), signal.SIGCONT)
            load_batch()
        time.sleep(1)
        print(count() - before)
    """
    result = jobs.run("-np", "1", *NO_HEARTBEAT, *script(tmp_path, code))
    assert int(jobs.output_of(0, result.stdout)[0]) <= 3


@pytest.mark.parametrize(
    ("flags", "is_excused"), [(0x400044, True), (0x400040, False)], ids=["exiting", "in a freezer"]
)
def test_a_process_that_sleeps_on_its_way_out_is_not_frozen(tmp_path, monkeypatch, flags, is_excused):
    """As when the kernel closes a large file on a network's file system."""
    (task := tmp_path / "7/task/7").mkdir(parents=True)
    (task / "stat").write_text(f"7 (a) R b) D 1 7 7 0 -1 {flags} 0 0\n")
    (tmp_path / "7/status").write_text("CoreDumping:\t0\n")
    monkeypatch.setattr(pulse, "_PROCESSES", tmp_path)
    assert pulse.could_answer_later(7) == is_excused


@pytest.mark.parametrize("answer", [b'{"job": "a", "from_the_future": 1}', b"?"])
def test_status_passes_over_a_job_of_another_version(answer):
    def serve():
        with contextlib.suppress(OSError):
            while True:
                desk.answer([listener.accept()[0]], answer)

    with listen(desk_name(os.urandom(8).hex())) as listener:
        listener.setblocking(True)
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            assert status("--json").startswith('{\n  "jobs"')
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
