"""Ranks and links that fail in a job on several hosts. Most tests hide the failure from the launcher."""

import sys

import pytest

from tests.engine.test_faults import WAITS, script, shielded
from tests.launch import jobs
from tests.rig.cluster import wait_until
from tests.transport import giving_up

# Ranks 0, 2 and 3 lead their hosts.
HOSTS = ["-H", "node1.test:2,node2.test:1,node3.test:2"]
PAIR = ["-H", "node1.test,node2.test"]


def launcher(cluster):
    return [*cluster.prefix(), *jobs.HALAY_RUN]


def lines_of(rank, output, stream="stdout"):
    return [line.decode() for line in jobs.output_of(rank, output, stream)]


@pytest.mark.parametrize(("victim", "host"), [(3, "node3"), pytest.param(1, "node1", marks=pytest.mark.slow)])
def test_a_death_ends_every_kind_of_wait_on_every_host(cluster, tmp_path, victim, host):
    code = f"""
        hvd.init()
        if rank == {victim}:
            if os.fork() == 0:  # A data loader's worker, which outlives its parent.
                time.sleep(60)
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        # The root of the tree is busy until all the others have heard.
        while rank == 0 and len(os.listdir({str(tmp_path)!r})) < 3:
            time.sleep(0.01)
        try:
            exec({list(WAITS.values())!r}[rank])
        except hvd.HorovodInternalError as error:
            print(error)
            open({str(tmp_path)!r} + f'/{{rank}}', 'w')
    """
    result = jobs.run(*HOSTS, *shielded(code), launcher=launcher(cluster))
    for rank in {0, 1, 2, 3, 4} - {victim}:
        (line,) = lines_of(rank, result.stdout)
        assert line.endswith(f"rank {victim} ({host}.test) died while rank {rank} waited for it")


def test_a_death_inside_a_transfer_is_named_and_leaves_nothing_behind(cluster):
    """It pins what `gloo_workers` and `gloo_sockets` know of Gloo."""
    code = """
        import psutil, threading
        from tests.transport.giving_up import left_over, resources
        hvd.init()
        hvd.shutdown()
        usual = resources()
        hvd.init()
        def die_in_the_middle_of_the_message(before=psutil.net_io_counters().bytes_sent):
            while psutil.net_io_counters().bytes_sent < before + 2_000_000:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            threading.Thread(target=die_in_the_middle_of_the_message).start()
        try:
            hvd.alltoall(np.zeros(20_000_000), name='big')
        except hvd.HorovodInternalError as error:
            print(error)
        hvd.shutdown()
        print(left_over(usual))
    """
    cluster.shape("100mbit")
    result = jobs.run(*PAIR, *shielded(code), launcher=launcher(cluster))
    assert lines_of(0, result.stdout) == [
        'alltoall "big": rank 1 (node2.test) died while rank 0 waited for it',
        "0 threads, 0 files",
    ]


@pytest.mark.slow
def test_giving_up_ends_every_stage_beside_a_frozen_host_and_leaves_nothing_behind(cluster):
    cluster.shape("200mbit")
    result = jobs.run(*PAIR, sys.executable, giving_up.__file__, launcher=launcher(cluster))
    for rank in (0, 1):
        rows = [line.split("|") for line in lines_of(rank, result.stdout)]
        assert [stage for stage, _, _ in rows] == list(giving_up.STAGES), result.stderr.decode()
        for _, error, left in rows:
            assert error.startswith(f"rank {1 - rank} (") and " died " in error
            assert left == "0 threads, 0 files"


@pytest.mark.slow
def test_a_rank_may_leave_while_its_last_call_is_still_on_the_wire(cluster):
    code = """
        for root in (0, 4, 2):
            hvd.init()
            print(hvd.broadcast(np.full(300_000, rank), root)[-1])
            hvd.shutdown()
    """
    cluster.shape("50mbit")
    result = jobs.run(*HOSTS, *script(code), launcher=launcher(cluster))
    assert result.returncode == 0, result.stderr.decode()
    assert [lines_of(rank, result.stdout) for rank in range(5)] == [["0", "4", "2"]] * 5


def test_a_cut_link_ends_the_wait_but_a_busy_rank_does_not(cluster):
    code = """
        import ctypes
        os.environ['HOROVOD_GLOO_TIMEOUT_SECONDS'] = '2'
        hvd.init()
        rank and ctypes.PyDLL(None).sleep(4)  # Holds the GIL.
        hvd.barrier()
        print('ready')
        try:
            while True:
                hvd.allreduce(np.ones(100_000))
        except hvd.HorovodInternalError as error:
            print(error)
    """
    with jobs.started(*PAIR, *script(code), launcher=launcher(cluster)) as job:
        jobs.read_until(job.stdout.fileno(), b"ready", 2)
        cluster.cut("node1.test", "node2.test")
        output, _ = job.communicate(timeout=jobs.DEADLINE_SECONDS)
    assert job.returncode == 0
    assert b"rank 1 (node2.test) could no longer be reached over the network while rank 0" in output


@pytest.mark.parametrize("count", [1_000_000, 1], ids=["in use", "idle"])
@pytest.mark.slow
def test_a_cut_between_hosts_that_are_not_neighbours_has_each_end_name_the_other(cluster, count):
    code = f"""
        os.environ['HOROVOD_GLOO_TIMEOUT_SECONDS'] = '2'
        hvd.init()
        print('ready')
        try:
            while True:
                hvd.allreduce(np.ones({count}))
        except hvd.HorovodInternalError as error:
            print(error)
    """
    with jobs.started(*HOSTS, *script(code), launcher=launcher(cluster)) as job:
        jobs.read_until(job.stdout.fileno(), b"ready", 5)
        cluster.cut("node2.test", "node3.test")
        output, _ = job.communicate(timeout=jobs.DEADLINE_SECONDS)
    assert output.count(b"could no longer be reached") == 5
    for rank, other in {2: "rank 3 (node3.test)", 3: "rank 2 (node2.test)", 4: "rank 2 (node2.test)"}.items():
        assert f"{other} could no longer be reached" in lines_of(rank, output)[-1]


@pytest.mark.slow
def test_a_cut_while_gloo_connects_has_each_end_name_the_other(cluster, tmp_path):
    code = f"""
        from halay._transport.between import gloo
        from tests.transport.giving_up import left_over, resources
        os.environ['HOROVOD_GLOO_TIMEOUT_SECONDS'] = '2'
        hvd.init()
        hvd.shutdown()
        usual = resources()
        def connect_once_cut(*arguments, connect=gloo.connect_gloo, **options):
            open({str(tmp_path)!r} + f'/{{rank}}', 'w').close()
            while not os.path.exists({str(tmp_path / "cut")!r}):
                time.sleep(0.01)
            return connect(*arguments, **options)
        gloo.connect_gloo = connect_once_cut
        try:
            hvd.init()
        except ConnectionError as error:
            print(error.ranks, left_over(usual))
    """
    with jobs.started(*HOSTS, *script(code), launcher=launcher(cluster)) as job:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 3, "the leaders")
        cluster.cut("node2.test", "node3.test")
        (tmp_path / "cut").touch()
        output, errors = job.communicate(timeout=jobs.DEADLINE_SECONDS)
    expected = [[f"[{other}] 0 threads, 0 files"] for other in (3, 2, 2)]
    assert [lines_of(rank, output) for rank in (2, 3, 4)] == expected, errors.decode()


@pytest.mark.slow
def test_a_rank_that_is_paused_with_a_full_window_is_not_taken_for_cut_off(cluster):
    code = """
        import threading
        os.environ['HOROVOD_GLOO_TIMEOUT_SECONDS'] = '2'
        hvd.init()
        pids = hvd.allgather_object(os.getpid())
        if rank == 0:
            threading.Timer(0.5, os.kill, (pids[1], signal.SIGSTOP)).start()
            threading.Timer(9, os.kill, (pids[1], signal.SIGCONT)).start()
        print(hvd.alltoall(np.ones(10_000_000)).sum())
    """
    cluster.shape("100mbit")
    result = jobs.run(*PAIR, *script(code), launcher=launcher(cluster))
    assert result.stdout.count(b":10000000.0\n") == 2, result.stderr.decode()


@pytest.mark.slow
def test_a_stall_names_the_rank_that_is_late_and_not_its_leader(cluster):
    code = """
        hvd.init()
        rank == 4 and time.sleep(60)
        hvd.allreduce(np.ones(1), name='w')
    """
    limits = ["--stall-check-warning-time-seconds", "2", "--stall-check-shutdown-time-seconds", "5"]
    result = jobs.run(*HOSTS, *limits, *script(code), launcher=launcher(cluster))
    warnings = [line for line in result.stderr.decode().splitlines() if "has waited" in line and '"w"' in line]
    assert result.returncode == 1 and any("rank 0 has waited" in line for line in warnings)
    assert all(" s for rank 4 (node3.test)." in line for line in warnings), warnings


@pytest.mark.slow
def test_a_leader_that_cannot_speak_is_named_by_hosts_that_are_not_its_neighbours(cluster):
    code = """
        import ctypes
        hvd.init()
        hvd.barrier()
        rank == 2 and ctypes.PyDLL(None).sleep(60)  # Holds the GIL.
        hvd.allreduce(np.ones(1), name='w')
    """
    limits = ["--stall-check-warning-time-seconds", "4"]
    with jobs.started(*HOSTS, *limits, *script(code), launcher=launcher(cluster)) as job:
        warnings = jobs.read_until(job.stderr.fileno(), b"same names.\n")
    assert warnings.count(b'"w": rank') == warnings.count(b" s for rank 2 (node2.test).")


@pytest.mark.parametrize("frozen", [1, 2])
@pytest.mark.slow
def test_a_rank_that_freezes_inside_a_transfer_is_named(cluster, frozen):
    code = f"""
        import threading
        hvd.init()
        data = np.zeros(20_000_000)
        hvd.barrier()
        if rank == {frozen}:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        hvd.allreduce_(data, name='big')
    """
    cluster.shape("100mbit")
    flags = ["-H", "node1.test:1,node2.test:2", "--stall-check-warning-time-seconds", "4"]
    with jobs.started(*flags, *script(code), launcher=launcher(cluster)) as job:
        warning = jobs.read_until(job.stderr.fileno(), b"same names.\n")
    assert f" s for rank {frozen} (node2.test).".encode() in warning


@pytest.mark.slow
def test_hosts_that_cannot_reach_each_other_are_named(cluster):
    cluster.cut("node2.test", "node3.test")
    code = """
        try:
            hvd.init()
        except ConnectionError as error:
            print(error.ranks)
            raise
    """
    result = jobs.run(*HOSTS, *script(code), launcher=launcher(cluster))
    assert lines_of(2, result.stdout) == ["[3]"] or lines_of(3, result.stdout) == ["[2]"]
    text = result.stderr.decode()
    assert result.returncode == 1 and "halay doctor" in text
    assert "node2.test cannot reach node3.test" in text or "node3.test cannot reach node2.test" in text


def test_an_interface_that_a_host_lacks_is_named(cluster):
    flag = ["--network-interface", cluster.interface("node1.test")]
    result = jobs.run(*PAIR, *flag, *script("hvd.init()"), launcher=launcher(cluster))
    assert result.returncode == 1
    assert f"has no working interface named {flag[1]}. It has lo, " in result.stderr.decode()


@pytest.mark.slow
def test_named_interfaces_are_used_and_passed_on_to_nccl(cluster):
    names = [cluster.interface(host) for host in cluster.hosts[:2]]
    code = "hvd.init()\nprint(os.environ['NCCL_SOCKET_IFNAME'], hvd.allreduce(np.ones(99_999), op=hvd.Sum)[-1])"
    result = jobs.run(*PAIR, "--network-interface", ",".join(names), *script(code), launcher=launcher(cluster))
    assert [lines_of(rank, result.stdout) for rank in (0, 1)] == [[f"={name} 2.0"] for name in names]


@pytest.mark.parametrize(("late", "text"), [("sys.exit(0)", "rank 3 exited"), ("time.sleep(60)", "for rank 3 to call")])
@pytest.mark.slow
def test_init_names_the_rank_on_another_host_that_does_not_come(cluster, late, text):
    code = f"rank == 3 and {late}\nhvd.init()"
    result = jobs.run(*HOSTS, "--start-timeout", "8", *script(code), launcher=launcher(cluster))
    assert result.returncode == 1 and text in result.stderr.decode()


def test_a_host_without_gloo_says_what_to_install(cluster):
    code = "rank and sys.modules.update(torch=None)\nhvd.init()"
    result = jobs.run(*PAIR, *script(code), launcher=launcher(cluster))
    assert result.returncode == 1 and "rank 1 (node2.test)" in jobs.last_line(result.stderr)
    assert b"node2.test cannot import" in result.stderr and b'"gloo" extra' in result.stderr


@pytest.mark.slow
def test_a_forked_child_that_exits_leaves_the_connections_alone(cluster):
    code = """
        import gc
        hvd.init()
        if os.fork() == 0:
            gc.collect()
            sys.exit(0)
        print(os.wait()[1], hvd.allreduce(np.ones(99_999), op=hvd.Sum)[-1])
    """
    result = jobs.run(*PAIR, *script(code), launcher=launcher(cluster))
    assert result.stdout.count(b":0 2.0\n") == 2, result.stderr.decode()
