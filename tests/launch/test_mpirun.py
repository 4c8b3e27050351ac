"""`--mpi` with a real Open MPI and a real MPICH. The hosts are namespaces with no route out."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.launch.jobs import DEADLINE_SECONDS, clean_environment, last_line, output_of, python, run, wait_until
from tests.launch.remote import TRAINING, matching, run_on, running_on, sorted_lines, trained, wait_until_empty
from tests.requirements import require_programs
from tests.rig.cluster import Cluster

TWO = ["--mpi", "-H", "node1.test,node2.test"]
RANK = "$OMPI_COMM_WORLD_RANK$PMI_RANK"


@pytest.fixture(params=["openmpi", "mpich"])
def environment(request, tmp_path_factory):
    """With one of Debian's two MPIs first on the PATH."""
    program = f"mpirun.{request.param}"
    require_programs(program)
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "mpirun").write_text(f'#!/bin/sh\nexec {shutil.which(program)} "$@"\n')
    (folder / "mpirun").chmod(0o755)
    # Debian has renamed the library that mpi4py's wheel links to.
    (folder / "libmpi.so.12").symlink_to(f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/libmpich.so.12")
    return clean_environment(PATH=f"{folder}:{os.environ['PATH']}", LD_LIBRARY_PATH=str(folder))


def test_ranks_get_the_environment_and_their_output_is_told_apart(cluster, environment, tmp_path):
    script = (
        f'printf {RANK}; sleep 0.1; echo " $(hostname) ${{SSH_CONNECTION##* }} $HOROVOD_RANK$DISPLAY$V"; echo e >&2'
    )
    flags = ["--mpi", "-H", "node1.test:2,node2.test", "-p", "2222", "--output-filename", "logs"]
    environment |= {"V": "64(x2)\n{'a b'}", "DISPLAY": ":0", "HOROVOD_RANK": "9"}
    result = run_on(cluster, *flags, "sh", "-c", script, env=environment, cwd=tmp_path)
    for rank, host in enumerate(["node1.test", "node1.test", "node2.test"]):
        assert output_of(rank, result.stdout) == [f"{rank} {host} 2222 64(x2)".encode(), b"{'a b'}"]
    assert (tmp_path / "logs/rank.2/stderr").read_bytes() == b"[2]<stderr>:e\n"


def test_training_equals_a_single_process(environment):
    flags = ["--mpi", "--tcp", "-H", "node1.test:2,node2.test", "--network-interface", "eth0"]
    with Cluster(2, plain=True) as cluster:
        result = run_on(cluster, *flags, *TRAINING, env=environment, host="node1.test")
    assert sorted_lines(result.stdout) == trained(["node1.test", "node1.test", "node2.test"]), result.stderr.decode()


def test_a_failure_before_init_ends_the_job_with_its_code(cluster, environment):
    result = run_on(cluster, *TWO, "sh", "-c", f"[ {RANK} = 1 ] && exit 7; sleep 600", env=environment)
    assert (result.returncode, last_line(result.stderr)) == (7, "halay: mpirun exited with code 7.")
    wait_until_empty(cluster)


@pytest.mark.parametrize("ending", ["kill", pytest.param("terminate", marks=pytest.mark.slow)])
def test_nothing_outlives_the_launcher(cluster, environment, ending):
    with running_on(cluster, *TWO, "sh", "-c", "echo ready; exec sleep 600", ranks=2, env=environment) as job:
        getattr(job, ending)()
        wait_until_empty(cluster)


@pytest.mark.parametrize("environment", ["openmpi"], indirect=True)
def test_a_stalled_reader_loses_no_output(cluster, environment):
    script = "echo ready; read line; seq -f %0999g 3000; sleep 1"
    options = {"ranks": 1, "env": environment, "stdin": subprocess.PIPE}
    with running_on(cluster, "--mpi", "-H", "node1.test", "sh", "-c", script, **options) as job:
        job.stdin.write(b"\n")
        wait_until(lambda: not matching(cluster, None, "--tag-output"))
        output, _ = job.communicate(timeout=DEADLINE_SECONDS)
    assert [int(line) for line in output_of(0, output)] == list(range(1, 3001))


@pytest.mark.slow
def test_a_cut_link_ends_the_job(cluster, environment):
    with running_on(cluster, *TWO, "sh", "-c", "echo ready; exec sleep 600", ranks=2, env=environment) as job:
        cluster.cut("node2.test")
        _, stderr = job.communicate(timeout=DEADLINE_SECONDS)
    assert job.returncode != 0
    assert b"node2" in stderr


def test_a_script_that_imports_mpi4py_gets_the_mpi_that_started_it(cluster, environment):
    command = [sys.executable, "-c", "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"]
    result = run_on(cluster, "--mpi", "-np", "2", *command, env=environment)
    assert output_of(0, result.stdout) == output_of(1, result.stdout) == [b"2"]


def test_a_function(cluster, environment):
    code = """if True:
    import halay, os
    data = os.urandom(1_000_000)
    def work():
        import halay.numpy as hvd
        hvd.init()
        print("no newline", end="")
        return hvd.rank(), data[::-1]
    assert halay.run(work, np=2, use_mpi=True) == [(0, data[::-1]), (1, data[::-1])]
    """
    result = run("-c", code, launcher=[*cluster.prefix(), sys.executable], env=environment)
    assert result.returncode == 0, result.stderr.decode()
    assert sorted_lines(result.stdout) == ["[0]<stdout>:no newline", "[1]<stdout>:no newline"]


@pytest.mark.parametrize("environment", ["mpich"], indirect=True)
def test_the_hosts_are_checked_first(cluster, environment):
    result = run_on(cluster, "--mpi", "-H", "keyless@node1.test", "true", env=environment)
    assert b"node1.test: it accepts none of your keys" in result.stderr


def test_an_mpich_that_the_hosts_lack(cluster, tmp_path):
    """It looks for its helper beside itself."""
    require_programs("mpirun.mpich")
    (tmp_path / "mpirun").symlink_to(shutil.which("mpirun.mpich"))
    result = run_on(cluster, *TWO, "true", env=clean_environment(PATH=f"{tmp_path}:{os.environ['PATH']}"))
    assert last_line(result.stderr).startswith(f"halay: a host has no {tmp_path}/hydra_pmi_proxy. Install MPICH")


def test_a_missing_mpirun(cluster, tmp_path):
    result = run_on(cluster, "--mpi", "-np", "2", *python("pass"), env=clean_environment(PATH=str(tmp_path)))
    assert (result.returncode, "Load your site's MPI" in last_line(result.stderr)) == (2, True)
