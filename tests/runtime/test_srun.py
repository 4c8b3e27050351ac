"""init() in the tasks of a plain srun."""

import shutil
import sys
import textwrap

import pytest

from tests.launch.remote import wait_until_empty
from tests.requirements import require_programs
from tests.rig.layout import HOME
from tests.runtime.launchers import TOUR, check_success, launch, scenario

slow = pytest.mark.slow
# Holds the first port of the step's meeting as a service that never speaks, and pesters the second.
STRANGER = """
    import os, socket, subprocess, sys, time
    from halay._runtime.meeting.port import ports_of
    if os.environ["SLURM_PROCID"] == "0":
        names = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")
        taken, used, *_ = ports_of("/".join(os.environ[name] for name in names) + "/[]/1")
        service, visits = socket.create_server(("", taken)), []
        task = subprocess.Popen(sys.argv[1:])
        while len(visits) < 3 and task.poll() is None:
            try:
                visits.append(socket.create_connection(("127.0.0.1", used)))
                visits[-1].send([b"", b"GET / HTTP/1.0\\r\\n\\r\\n", bytes(40)][len(visits) - 1])
            except ConnectionRefusedError:
                time.sleep(0.01)
        open("pestered", "w").close()
        sys.exit(task.wait())
    while not os.path.exists("pestered"):
        time.sleep(0.01)
    os.execv(sys.argv[1], sys.argv[1:])
"""


def srun(slurm, flags, *command, **variables):
    return launch(slurm, "srun", *flags.split(), *command, **{"XDG_STATE_HOME": "", "HOME": HOME} | variables)


def test_one_node_needs_no_secret(slurm):
    check_success(srun(slurm, "-w node2 -N1 -n3", *scenario("tour"), HOME="/dev/null"), "222", TOUR)


@pytest.mark.parametrize(("order", "hosts"), [("cyclic", "121"), pytest.param("block", "1122", marks=slow)])
def test_two_nodes_share_a_secret_in_the_home_folder(slurm, order, hosts):
    shutil.rmtree(slurm.cluster.home / ".local", ignore_errors=True)
    flags = f"-N2 -n{len(hosts)} --ntasks-per-node=2 -m {order}"
    check_success(srun(slurm, flags, *scenario("tour")), hosts, TOUR)
    (secret,) = (slurm.cluster.home / ".local/state/halay").iterdir()
    assert secret.stat().st_mode & 0o777 == 0o600


def test_with_no_home_folder_the_secret_must_be_given(slurm):
    result = srun(slurm, "-N2", *scenario("once"), HOME="/dev/null")
    assert result.returncode and "export HALAY_SECRET=" in result.stderr


def test_tasks_with_different_secrets_do_not_meet(slurm):
    command = ["sh", "-c", 'HALAY_SECRET=$SLURM_PROCID exec "$@"', "sh", *scenario("once")]
    result = srun(slurm, "-N2", *command, HOROVOD_START_TIMEOUT="2")
    assert result.returncode and result.stderr.count("the same HALAY_SECRET") == 2


@pytest.mark.slow
def test_strangers_at_the_ports_do_no_harm(slurm, tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(STRANGER), *scenario("once")]
    check_success(srun(slurm, "-N2", *command, cwd=tmp_path, HOME="/dev/null", HALAY_SECRET="given"), "12")


@pytest.mark.parametrize("flags", ["-N1 -n2", "-N2"])
def test_a_task_that_never_calls_init_is_named(slurm, flags):
    result = srun(slurm, flags, *scenario("fail", "absent", "wait"), HOROVOD_START_TIMEOUT="1")
    assert result.returncode and "s for rank 1 to call it too" in result.stderr


@pytest.mark.parametrize("flags", ["-N1 -n2", pytest.param("-N2", marks=slow)])
def test_a_task_that_dies_is_named(slurm, flags):
    result = srun(slurm, flags, *scenario("fail", "kill", "wait"))
    assert result.returncode and "HorovodInternalError" in result.stderr and "rank 1 (node" in result.stderr
    wait_until_empty(slurm)


def test_variables_exported_for_pytorch_do_not_make_separate_jobs(slurm):
    variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "node1.test", "MASTER_PORT": "29500"}
    check_success(srun(slurm, "-w node1 -N1 -n2 --mpi=pmi2", *scenario("once"), **variables), "11")


def test_a_batch_scripts_own_process_is_a_job_of_one(slurm, tmp_path):
    command = ["sbatch", "--wait", "-N2", "-n4", "-o", "out", "--wrap", " ".join(scenario("once"))]
    result = launch(slurm, *command, cwd=tmp_path)
    result.stdout = (tmp_path / "out").read_text()
    check_success(result, "1")


@pytest.mark.parametrize(
    "inner",
    [
        "mpirun.openmpi --allow-run-as-root --oversubscribe -bind-to none -np 2",
        pytest.param("mpiexec.mpich -launcher fork -n 2", marks=slow),
        pytest.param(f"{sys.executable} -m torch.distributed.run --nproc-per-node=2 --no-python", marks=slow),
    ],
    ids=["mpirun", "mpiexec", "torchrun"],
)
def test_the_launcher_inside_a_step_counts(slurm, inner):
    require_programs(inner.split()[0])
    if "torch.distributed" in inner:
        pytest.importorskip("torch")
    result = srun(slurm, "-w node1 -n1 -c2", *inner.split(), *scenario("once"), HOROVOD_CPU_OPERATIONS="gloo")
    check_success(result, "11")
