"""Peers that leave, die, freeze, stall or are cut off while a message waits for them."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import psutil
import pytest

import halay.numpy as hvd
from halay._config import Patience
from halay._runtime.process_sets import engine_of
from tests.engine.test_faults import script, shielded
from tests.engine.test_shutdown import resources
from tests.launch import jobs
from tests.launch.jobs import wait_until
from tests.messages.test_values import LARGE, everywhere, neighbours
from tests.transport.test_faults import launcher, lines_of

ATTEMPT = """
        def attempt(call, *arguments):
            try:
                call(*arguments)
            except hvd.HorovodInternalError as error:
                print(error)
"""
PLACES = ["one host", pytest.param("hosts", marks=pytest.mark.slow)]


def run_three(request, place, command):
    if place == "one host":
        return jobs.run("-np", "3", *command)
    return jobs.run(
        "-H", "node1.test,node2.test,node3.test", *command, launcher=launcher(request.getfixturevalue("cluster"))
    )


@pytest.mark.ranks(3)
@everywhere
@pytest.mark.parametrize("leaver", [0, 2])
def test_a_third_rank_may_leave(leaver):
    if hvd.rank() == leaver:
        return
    (peer,), got = {0, 1, 2} - {leaver, hvd.rank()}, np.zeros(1)
    anyone = hvd.recv_async(got, tag=1)
    for call in (hvd.recv, hvd.send):
        with pytest.raises(hvd.HorovodInternalError, match=rf"rank {leaver}: rank {leaver} \(.*\) called shutdown"):
            call(np.zeros(1), leaver)
    hvd.send(np.ones(1), peer, 1)
    assert (hvd.synchronize(anyone), got[0]) == (peer, 1)
    if hvd.rank() == 1:
        with pytest.raises(hvd.HorovodInternalError, match=r"^recv from any rank: .* no other sender is left"):
            hvd.recv(got)


@pytest.mark.ranks(3)
@everywhere
def test_a_finished_send_can_be_received_after_its_sender_has_left():
    if hvd.rank() == 2:
        hvd.send(np.arange(LARGE), 0, 1)
    elif hvd.rank() == 0:
        got = np.zeros(LARGE, np.int64)
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 2 \(.*\) (called shutdown|exited)"):
            hvd.recv(got, 2, 0)
        assert hvd.recv(got, tag=1) == 2
        assert np.array_equal(got, np.arange(LARGE))


@pytest.mark.ranks(3)
@everywhere
def test_shutdown_fails_what_is_pending_and_leaves_nothing_behind():
    def use():
        right, left = neighbours()
        hvd.send(np.ones(1), right)
        hvd.recv(np.ones(1), left)
        hvd.barrier()
        handles = [hvd.send_async(np.ones(LARGE), left, 1), hvd.recv_async(np.ones(1), left, 2)]
        hvd.barrier()
        hvd.shutdown()
        for handle in handles:
            assert hvd.poll(handle)
            with pytest.raises(hvd.HorovodInternalError, match=r"called shutdown|exited"):
                hvd.synchronize(handle)

    use()
    before = resources()
    for _ in range(3):
        hvd.init()
        use()
    assert resources() == before


@pytest.mark.ranks(2)
def test_one_host_has_no_port_and_a_set_without_messages_no_thread():
    hvd.shutdown()
    threads, ports = set(threading.enumerate()), set(psutil.Process().net_connections("inet"))
    hvd.init()
    assert set(threading.enumerate()) <= threads
    hvd.send(np.ones(1), 1 - hvd.rank())
    hvd.recv(np.ones(1))
    assert set(psutil.Process().net_connections("inet")) <= ports


@pytest.mark.ranks(3)
@everywhere
@pytest.mark.parametrize(
    ("call", "text"),
    [
        ("send", r"^send to rank 2 with tag 3: rank 0 has waited \d+ s for rank 2 \(.*\) to receive it\. .* The limit"),
        (
            "recv",
            r"^recv from rank 2 with tag 3: rank 0 has waited .* to send\. .* other tags have come: 4\. The limit",
        ),
    ],
    ids=["send", "recv"],
)
def test_an_unmatched_call_fails_at_the_stall_limit(call, text):
    if hvd.rank() == 2 and call == "recv":
        hvd.send(np.ones(1), 0, 4)
    if hvd.rank() == 0:
        handle = getattr(hvd, f"{call}_async")(np.ones(1), 2, 3)
    hvd.barrier()
    if hvd.rank() == 0:
        engine_of(hvd.global_process_set).stalls.patience = Patience(60, 0.1)
        with pytest.raises(hvd.HorovodInternalError, match=text):
            hvd.synchronize(handle)
    else:
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 \(.*\) reached the stall time limit"):
            hvd.recv(np.ones(1), 0) if hvd.rank() == 1 else hvd.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ending", ["interrupt", "shutdown"])
def test_a_signal_handler_ends_the_wait_on_both_sides(ending):
    def handle(*_):
        if ending == "interrupt":
            raise KeyboardInterrupt
        hvd.shutdown()

    def signal_once_it_waits():
        engine = engine_of(hvd.global_process_set)
        wait_until(lambda: any(call.is_blocking for call in engine.open_calls("")))
        os.kill(os.getpid(), signal.SIGUSR1)

    if hvd.rank():
        with pytest.raises(hvd.HorovodInternalError, match=f"rank 0 .*{ending}"):
            hvd.recv(np.ones(1), 0)
        return
    before = signal.signal(signal.SIGUSR1, handle)
    (thread := threading.Thread(target=signal_once_it_waits)).start()
    with pytest.raises(KeyboardInterrupt if ending == "interrupt" else hvd.HorovodInternalError):
        hvd.recv(np.ones(1), 1)
    thread.join()
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rounds", [10, pytest.param(500, marks=pytest.mark.slow)])
def test_a_signal_at_any_moment_leaves_nothing_stuck(rounds):
    def handle(*_):
        struck.append(True)
        if choices.random() < 0.5:
            raise KeyboardInterrupt
        hvd.shutdown()

    choices, rank, threads = random.Random(0), hvd.rank(), set(threading.enumerate())
    before = signal.signal(signal.SIGALRM, handle)
    for number in range(rounds):
        data, struck = np.zeros([1, 100_000][number % 2]), []
        # This starts the thread, as Python's own code for that does not survive every interrupt.
        hvd.send(data, rank)
        hvd.recv(data, rank)
        hvd.barrier()
        # The last is for a call after the handler's shutdown(). Python drops what is raised inside a finalizer.
        with contextlib.suppress(KeyboardInterrupt, hvd.HorovodInternalError, ValueError):
            if rank == 0:
                signal.setitimer(signal.ITIMER_REAL, choices.uniform(0.0001, 0.004))
            while not struck:
                hvd.send(data, 1 - rank)
                hvd.recv(data, 1 - rank)
        hvd.shutdown()
        hvd.init()
    signal.signal(signal.SIGALRM, before)
    wait_until(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("place", PLACES)
def test_a_death_fails_the_calls_that_need_that_rank_and_no_others(request, place):
    code = f"""{ATTEMPT}
        hvd.init()
        data = np.zeros(3_000_000)
        if rank == 1:
            hvd.send(data, 0)
            if os.fork() == 0:  # A data loader's worker, which outlives its parent.
                time.sleep(60)
            os.kill(os.getpid(), signal.SIGKILL)
        rank or hvd.recv(data, 1)
        attempt(hvd.recv, data, 1)
        attempt(hvd.send, data, 1)
        attempt(hvd.recv, data, None, 9)
        hvd.send(data + rank, 2 - rank)
        print(hvd.recv(data, 2 - rank), data[-1])
    """
    result = run_three(request, place, shielded(code))
    for rank in (0, 2):
        *errors, last = lines_of(rank, result.stdout)
        calls = [line.partition(": rank 1 (")[0] for line in errors]
        assert calls == ["recv from rank 1", "send to rank 1", "recv from any rank with tag 9"]
        assert all(line.endswith(f"died while rank {rank} waited for it") for line in errors)
        assert last == f"{2 - rank} {2.0 - rank}"


@pytest.mark.parametrize("place", PLACES)
def test_a_death_is_seen_after_a_third_rank_has_exited(request, place):
    code = f"""{ATTEMPT}
        hvd.init()
        data = np.zeros(3_000_000)
        if rank == 2:
            sys.exit()
        attempt(hvd.recv, data, 2)
        def exchange():
            for step in range(10**6):
                hvd.send(data, 1 - rank)
                hvd.recv(data, 1 - rank)
                rank and not step and signal.setitimer(signal.ITIMER_REAL, 0.05)
        attempt(exchange)
    """
    first, second = lines_of(0, run_three(request, place, shielded(code)).stdout)
    assert first.endswith("exited while rank 0 waited for it")
    assert ": rank 1 (" in second and second.endswith("died while rank 0 waited for it")


def test_a_receiver_may_exit_at_once_and_the_launcher_blames_the_rank_that_left():
    code = """
        hvd.init()
        if rank == 1:
            hvd.recv(np.zeros(1_000_000), 0)
            os._exit(0)
        hvd.send(np.zeros(1_000_000), 1)
        print('sent')
        hvd.send(np.zeros(1), 1)
    """
    result = jobs.run("-np", "2", *script(code))
    assert (result.returncode, lines_of(0, result.stdout)) == (1, ["sent"])
    assert "rank 1" in jobs.last_line(result.stderr)


def test_a_stall_warning_says_what_the_peer_is_doing(tmp_path):
    code = f"""
        hvd.init()
        while rank and not os.path.exists({str(tmp_path / "warned")!r}):
            time.sleep(0.01)
        hvd.send(np.ones(1), 1) if rank == 0 else hvd.recv(np.ones(1), 0) if rank == 1 else None
    """
    with jobs.started("-np", "3", "--stall-check-warning-time-seconds", "1", *script(code)) as job:
        report = jobs.read_until(job.stderr.fileno(), b"waiting in send to rank 1").decode()
        (tmp_path / "warned").touch()
        assert job.wait(jobs.DEADLINE_SECONDS) == 0
    assert "send to rank 1: rank 0 has waited" in report and "slow: in no collective" in report
    assert "rank 2" not in report and "ranks 1" not in report


@pytest.mark.slow
def test_a_frozen_peer_is_named_after_a_third_rank_has_exited():
    code = f"""{ATTEMPT}
        hvd.init()
        if rank < 2:
            attempt(hvd.recv, np.ones(1), 2)
            rank and os.kill(os.getpid(), signal.SIGSTOP)
            attempt(hvd.recv, np.ones(1), 1)
    """
    result = jobs.run("-np", "3", "--heartbeat-timeout-seconds", "2", *script(code))
    assert "was frozen while rank 0 waited for it" in lines_of(0, result.stdout)[1]


@pytest.mark.slow
def test_a_cut_link_ends_the_wait_but_a_full_one_does_not(cluster):
    code = f"""{ATTEMPT}
        os.environ['HOROVOD_GLOO_TIMEOUT_SECONDS'] = '2'
        hvd.init()
        data = np.zeros(5_000_000)
        if rank == 2:
            sys.exit()  # This ends the set's own watch on the network.
        attempt(hvd.recv, data, 2)
        rank and time.sleep(5)
        hvd.recv(data, 0) if rank else hvd.send(data, 1)
        print('ready')
        attempt(hvd.recv, data, 1 - rank)
    """
    with jobs.started("-H", "node1.test,node2.test:2", *script(code), launcher=launcher(cluster)) as job:
        jobs.read_until(job.stdout.fileno(), b"ready", 2)
        cluster.cut("node1.test", "node2.test")
        jobs.read_until(job.stdout.fileno(), b"rank 1 (node2.test) could no longer be reached over the network")


@pytest.mark.slow
def test_an_elastic_job_recovers_from_a_death_in_a_ring():
    code = """
        hvd.init()
        state = hvd.elastic.ObjectState(step=0)
        @hvd.elastic.run
        def train(state):
            while state.step < 6:
                if state.step == 3 and hvd.size() == 3 and rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                hvd.send(np.array([state.step]), (hvd.rank() + 1) % hvd.size())
                hvd.recv(got := np.zeros(1, int), (hvd.rank() - 1) % hvd.size())
                state.step = int(got[0]) + 1
                state.commit()
        train(state)
        print(state.step)
    """
    result = jobs.run("-np", "3", "--min-np", "2", "-H", "localhost:3", *script(code))
    assert result.returncode == 0, result.stderr.decode()
    assert lines_of(0, result.stdout) == ["6"]


def test_a_peer_that_leaves_in_the_middle_of_a_call_raises_no_sigpipe():
    code = """
        import signal
        from halay._engine.messages import switch
        from halay._transport.interface import Cause

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        caller, peer = (switch.Switch(me, 2, False, None) for me in range(2))
        caller.learn([caller.card, peer.card])

        def leave(connection):  # It is called between the connection and the first words on it.
            switch.is_same_user = lambda _: True
            peer.close(Cause.EXITED)
            return True

        switch.is_same_user = leave
        print(caller.dial(1).member)
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, "1\n"), result.stderr
