"""With no agent, the ranks watch and ask each other."""

import contextlib
import subprocess
import sys

import pytest

from tests.diagnosis.scripts import IN_CRUNCH, await_states, entries, script
from tests.diagnosis.test_heartbeat import FREEZES
from tests.launch import jobs
from tests.launch.remote import run_on
from tests.requirements import require_programs


@contextlib.contextmanager
def tasks(folder, code, count, **variables):
    """Processes as srun starts them on one node. Nothing ends the others when one fails."""
    step = {"SLURM_JOB_ID": str(folder), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "1"}
    step |= {"SLURM_STEP_NUM_TASKS": str(count), **variables}
    command = script(folder, code)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(jobs.started(launcher=command, env=jobs.clean_environment(SLURM_PROCID=str(n), **step)))
            for n in range(count)
        ]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["last", "0"])
def test_peers_name_a_frozen_rank_and_leave_nothing_running(tmp_path, frozen):
    code = FREEZES.replace("rank == last", f"rank == {frozen}").replace("if rank else", f"if rank and {frozen} else")
    with tasks(tmp_path, code, 3, HALAY_HEARTBEAT_TIMEOUT_SECONDS="1") as ranks:
        outputs = [rank.communicate(timeout=jobs.DEADLINE_SECONDS)[0] for rank in ranks]
    victim = 2 if frozen == "last" else 0
    assert [rank.returncode for rank in ranks] == [-9 if rank == victim else 1 for rank in range(3)]
    assert [f"rank {victim} (".encode() in text and b"was frozen" in text for text in outputs].count(True) == 2


def test_reports_and_status_cover_the_ranks_of_this_host(tmp_path):
    code = "hvd.init()\nhvd.rank() and crunch()\nhvd.barrier()"
    limits = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.5", "HALAY_HEARTBEAT_TIMEOUT_SECONDS": "0.5"}
    with tasks(tmp_path, code, 2, **limits) as ranks:
        job = await_states(tmp_path, ["waiting", "busy"])
        told = entries(jobs.read_until(ranks[0].stderr.fileno(), b"in crunch\n"))
    assert job["launcher"] is None and [rank["pid"] for rank in job["ranks"]] == [rank.pid for rank in ranks]
    assert told["rank 1"].endswith(IN_CRUNCH)


def test_nothing_grows_over_many_sessions(tmp_path):
    code = """
        import gc, psutil
        def cycle(count):
            for _ in range(count):
                hvd.init()
                hvd.shutdown()
            gc.collect()
            return psutil.Process().num_fds(), psutil.Process().num_threads(), len(gc.get_objects())
        print(*cycle(5), *cycle(100))
    """
    with tasks(tmp_path, code, 2) as ranks:
        for rank in ranks:
            counts = list(map(int, rank.communicate(timeout=jobs.DEADLINE_SECONDS)[0].split()))
            # A peer may be a moment later in hanging up, and an ended thread in going.
            assert all(
                after - before <= slack for before, after, slack in zip(counts[:3], counts[3:], (2, 2, 50), strict=True)
            )


@contextlib.contextmanager
def by_variables(cluster, folder, code):
    """A rank on each of two hosts."""
    variables = ["WORLD_SIZE=2", "MASTER_ADDR=node1.test", "MASTER_PORT=29555", "HALAY_HEARTBEAT_TIMEOUT_SECONDS=1"]
    command = script(folder, code)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                jobs.started(f"RANK={n}", *variables, *command, launcher=[*cluster.prefix(host), "env"])
            )
            for n, host in enumerate(cluster.hosts[:2])
        ]


@pytest.mark.slow
def test_a_lone_rank_on_another_host_is_frozen_only_if_it_is_neither_busy_nor_cut_off(cluster, tmp_path):
    code = """
        hvd.init()
        hvd.rank() and crunch(3)
        hvd.barrier()
        print('ready', flush=True)
        await_file('go')
        hvd.barrier()
        print('going', flush=True)
        hvd.rank() and freeze()
        hvd.barrier()
    """
    with by_variables(cluster, tmp_path, code) as (first, second):
        for rank in (first, second):
            jobs.read_until(rank.stdout.fileno(), b"ready")
        cluster.cut("node1.test", "node2.test")
        with pytest.raises(subprocess.TimeoutExpired):
            first.wait(3)
        cluster.heal()
        (tmp_path / "go").touch()
        output, errors = first.communicate(timeout=jobs.DEADLINE_SECONDS)
    assert b"going" in output and b"barrier: rank 1 (node2.test) was frozen while rank 0" in errors


@pytest.mark.slow
def test_under_mpirun(cluster, tmp_path):
    require_programs("mpirun.openmpi")
    flags = ["--mpi", "--tcp", "-H", "node1.test:2,node2.test:1", "--heartbeat-timeout-seconds", "2"]
    result = run_on(cluster, *flags, *script(tmp_path, FREEZES))
    assert result.returncode and b"rank 2 (node2.test) was frozen while" in result.stdout, result.stderr.decode()


@pytest.mark.slow
def test_under_torchrun(cluster, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]
    launcher = [*cluster.prefix("node1.test"), "env", "HALAY_HEARTBEAT_TIMEOUT_SECONDS=2", *torchrun]
    result = jobs.run(*script(tmp_path, FREEZES), launcher=launcher)
    assert result.returncode and b"rank 1 (node1.test) was frozen while rank 0" in result.stdout
