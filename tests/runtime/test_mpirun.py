"""init() under Open MPI's mpirun and MPICH's mpiexec."""

import importlib.util
import sys

import pytest

from tests.launch.jobs import HALAY_RUN
from tests.launch.remote import wait_until_empty
from tests.requirements import require_programs, unavailable
from tests.runtime.launchers import TOUR, check_success, launch, scenario, without_mpi4py

slow = pytest.mark.slow
HOROVODS_FLAGS = "--allow-run-as-root -bind-to none -map-by slot -x PATH -mca pml ob1 -mca btl ^openib"
# A script that starts MPI itself gets no help in choosing between two MPIs, or in keeping off docker0.
OWN_IMPORT = {"MPI4PY_MPIABI": "openmpi", "OMPI_MCA_btl_tcp_if_exclude": "lo,docker0"}


@pytest.fixture(autouse=True)
def require_mpi():
    require_programs("mpirun.openmpi", "mpiexec.mpich")
    if importlib.util.find_spec("mpi4py") is None:
        unavailable("mpi4py is not installed")


def slots(hosts):
    return ",".join(f"node{number}.test:{hosts.count(number)}" for number in dict.fromkeys(hosts))


def open_mpi(rig, hosts, *words, **variables):
    command = ["mpirun.openmpi", "-np", str(len(hosts)), "-H", slots(hosts), *HOROVODS_FLAGS.split()]
    command += ["-mca", "mpi_yield_when_idle", "1"]
    command += [word for name in ("OMP_NUM_THREADS", *variables) for word in ("-x", name)]
    return launch(rig, *command, *scenario(*words), host="node1", **variables)


def mpich(rig, hosts, *words, **variables):
    command = ["mpiexec.mpich", "-n", str(len(hosts)), "-hosts", slots(hosts), *scenario(*words)]
    return launch(rig, *command, **variables)


@pytest.mark.parametrize("has_mpi4py", [True, False])
def test_the_line_from_horovods_documents(cluster, tmp_path, has_mpi4py):
    variables = {"OMPI_MCA_rmaps_base_oversubscribe": "1"} | ({} if has_mpi4py else without_mpi4py(tmp_path))
    command = ["mpirun.openmpi", "-np", "2", *HOROVODS_FLAGS.split(), *scenario("once")]
    result = launch(cluster, *command, host="node1", **variables)
    check_success(result, "11", mpi=has_mpi4py)
    assert "halay:" not in result.stderr


@pytest.mark.parametrize("hosts", [pytest.param("111", marks=slow), "1112"])
def test_open_mpi(cluster, hosts):
    check_success(open_mpi(cluster, hosts, "tour"), hosts, TOUR, mpi=True)


@pytest.mark.parametrize("hosts", ["111", pytest.param("112", marks=slow)])
def test_gloo_can_be_chosen(cluster, hosts):
    check_success(open_mpi(cluster, hosts, "tour", HOROVOD_CPU_OPERATIONS="gloo"), hosts, TOUR)


def test_a_sites_choice_of_interfaces_stands(cluster, tmp_path):
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("btl_tcp_if_include = 10.77.0.0/24\n")
    check_success(open_mpi(cluster, "12", "once", HOME=str(tmp_path)), "12", mpi=True)


def test_open_mpi_needs_mpi4py_between_hosts(cluster, tmp_path):
    result = open_mpi(cluster, "12", "once", **without_mpi4py(tmp_path))
    assert result.returncode and "pip install mpi4py" in result.stderr and "found" not in result.stdout


@pytest.mark.parametrize("hosts", ["111", "112"])
def test_mpich_without_mpi4py(cluster, tmp_path, hosts):
    result = mpich(cluster, hosts, "tour", **without_mpi4py(tmp_path))
    check_success(result, hosts, TOUR)
    assert result.stderr.count("using Gloo between hosts") == ("2" in hosts)


def test_a_launcher_that_tells_too_little_does_not_make_separate_jobs(cluster):
    result = launch(cluster, "mpiexec.mpich", "-pmi-port", "-n", "2", sys.executable, "-c",
                    "import halay.numpy as hvd; hvd.init()", host="node1")  # fmt: skip
    assert result.returncode and "init(comm=MPI.COMM_WORLD)" in result.stderr


@pytest.mark.parametrize("hosts", [pytest.param("1111", marks=slow), "1122"])
def test_communicators(cluster, hosts):
    check_success(open_mpi(cluster, hosts, "communicators", **OWN_IMPORT), hosts, TOUR, mpi=True)


def test_the_script_may_use_mpi4py_and_end_late(cluster):
    result = open_mpi(cluster, "12", "mpi4py_after_init")
    check_success(result, "12", mpi=True)
    assert "saved" in result.stdout


@pytest.mark.parametrize("hosts", ["111", pytest.param("1112", marks=slow)])
def test_lists_of_ranks_under_horovodrun(cluster, hosts):
    check_success(launch(cluster, *HALAY_RUN, "-H", slots(hosts), *scenario("tour")), hosts, TOUR)


def test_a_communicator_under_horovodrun_needs_its_mpi_flag(cluster):
    command = [*HALAY_RUN, "-np", "2", *scenario("communicators")]
    result = launch(cluster, *command, host="node1", **OWN_IMPORT)
    assert result.returncode and "MPI counts 1. Add --mpi" in result.stderr
    command = [*HALAY_RUN, "--mpi", "-np", "4", *scenario("communicators")]
    check_success(launch(cluster, *command, host="node1", **OWN_IMPORT), "1111", TOUR, mpi=True)


@pytest.mark.parametrize(
    ("hosts", "words", "code"),
    [
        ("11", "exit", 7),
        ("12", "raise", 1),
        ("11", "exit sleep mpi4py", 7),
        pytest.param("12", "exit wait", 7, marks=slow),
        pytest.param("12", "raise sleep mpi4py", 1, marks=slow),
        pytest.param("12", "kill", 137, marks=slow),
    ],
)
def test_a_failed_rank_ends_the_job(cluster, hosts, words, code):
    def files():
        return [cluster.run(["ls", "/dev/shm"], host) for host in cluster.hosts[:2]]

    before = files()
    assert open_mpi(cluster, hosts, "fail", *words.split(), **OWN_IMPORT).returncode == code
    wait_until_empty(cluster)
    assert files() == before


@pytest.mark.parametrize(("hosts", "how", "code"), [("11", "exit", 7), pytest.param("12", "raise", 1, marks=slow)])
def test_a_failed_rank_ends_the_job_under_mpich(cluster, tmp_path, hosts, how, code):
    result = mpich(cluster, hosts, "fail", how, **without_mpi4py(tmp_path))
    assert result.returncode == code and ("ZeroDivisionError" in result.stderr) == (how == "raise")
    wait_until_empty(cluster)


@pytest.mark.parametrize("launcher", [open_mpi, mpich])
@pytest.mark.slow
def test_a_rank_that_never_calls_init_is_not_awaited_for_ever(cluster, launcher):
    result = launcher(cluster, "12", "fail", "absent", HOROVOD_START_TIMEOUT="2")
    assert result.returncode and "rank 0 has waited" in result.stderr
    wait_until_empty(cluster)
