"""`--visible-devices-env`."""

import pytest

from halay._launch.job import LaunchError, VisibleDevices
from halay._launch.visible_devices import HostDevices
from tests.launch.jobs import clean_environment, last_line, python, run
from tests.launch.remote import rewritten, run_on
from tests.launch.test_mpirun import environment  # noqa: F401
from tests.launch.test_options import job_for
from tests.launch.test_torch_variables import SHOW, shown

NAME = "RBLN_VISIBLE_DEVICES"
FLAG = ["--visible-devices-env", NAME]


def devices(listed):
    return HostDevices(VisibleDevices(NAME, listed), "node1", {})


def with_a_list_on_node2(cluster):
    return rewritten(cluster.home / ".bashrc", f"[ $HOSTNAME = node2.test ] && export {NAME}=c,d\n")


@pytest.mark.parametrize(
    ("listed", "chosen"),
    [(None, "0 1"), ("all", "0 1"), ("5, 3,1", "5 3"), ("GPU-8f-1,MIG-2-3,", "GPU-8f-1 MIG-2-3"), ("4-7", "4 5")],
)
def test_lists(listed, chosen):
    assert devices(listed).for_ranks(2) == chosen.split()


@pytest.mark.parametrize(
    ("listed", "problem"),
    [
        ("", "hides every"),
        ("-1", "hides every"),
        ("NoDevFiles", "hides every"),
        ("0,-1,1", "2 ranks"),
        ("1,1", "same"),
        ("3-1,4,5", "1-3"),
    ],
)
def test_bad_lists(listed, problem):
    with pytest.raises(LaunchError, match=f"{NAME} is '{listed}' on node1, .*{problem}"):
        devices(listed).for_ranks(2)


@pytest.mark.parametrize("name", ["0,1", "NPUS=0,1", "", "LOCAL_RANK", "HOROVOD_RANK"])
def test_bad_names(name):
    with pytest.raises(LaunchError, match="such as CUDA_VISIBLE_DEVICES"):
        job_for(f"-np 2 --visible-devices-env '{name}' x")


def test_a_worker_gets_the_device_of_its_slot_unless_that_is_in_use():
    assert [devices("a,b,c").for_worker(1, taken) for taken in ([], ["b"], ["a", "b"])] == ["b", "a", "c"]
    with pytest.raises(LaunchError, match="need a device each"):
        devices("a,b").for_worker(0, ["a", "b"])


def test_one_host():
    assert shown(run("-np", "2", *FLAG, *SHOW), f"{NAME} LOCAL_RANK") == ["0 0", "1 1"]
    result = run("-np", "2", *FLAG, *SHOW, env=clean_environment(**{NAME: "7"}))
    assert (result.returncode, result.stdout) == (2, b"")
    assert "but its 2 ranks need a device each" in last_line(result.stderr)


def test_a_hosts_own_list_comes_before_the_launchers_but_after_an_assignment(cluster):
    flags, listed = ["-H", "node1.test:2,node2.test:2", *FLAG], clean_environment(**{NAME: "a,b"})
    with with_a_list_on_node2(cluster):
        assert shown(run_on(cluster, *flags, *SHOW, env=listed), NAME) == ["a", "b", "c", "d"]
        assert shown(run_on(cluster, *flags, f"{NAME}=e,f", *SHOW), NAME) == ["e", "f", "e", "f"]
        result = run_on(cluster, "-H", "node1.test,node2.test:3", *FLAG, *SHOW)
    assert (result.returncode, result.stdout) == (2, b"")
    assert f"{NAME} is 'c,d' on node2.test, but its 3 ranks" in last_line(result.stderr)


@pytest.mark.slow
def test_through_mpirun(cluster, environment):  # noqa: F811
    listed = environment | {NAME: "a,b"}
    with with_a_list_on_node2(cluster):
        result = run_on(cluster, "--mpi", "-H", "node1.test:2,node2.test:2", *FLAG, *SHOW, env=listed)
    assert shown(result, NAME) == ["a", "b", "c", "d"]
    assert shown(run_on(cluster, "--mpi", "-np", "2", *FLAG, *SHOW, env=listed), NAME) == ["a", "b"]
    result = run_on(cluster, "--mpi", "-np", "3", *FLAG, *SHOW, env=listed)
    assert (result.returncode, "3 ranks need a device each" in last_line(result.stderr)) == (2, True)


@pytest.mark.slow
def test_each_slurm_node_has_its_own_list(slurm):
    flag, allocation = ["--visible-devices-env", "CUDA_VISIBLE_DEVICES"], ["salloc", "--quiet", "-N2", "--gpus=6"]
    options = {"before": allocation, "env": clean_environment(CUDA_VISIBLE_DEVICES="9")}
    assert shown(run_on(slurm, *flag, *SHOW, **options), flag[1]) == ["0", "1", "2", "3", "0", "1"]
    result = run_on(slurm, "-H", "node1,node2:3", *flag, *SHOW, **options)
    assert b"CUDA_VISIBLE_DEVICES is '0,1' on node2, but its 3 ranks" in result.stderr
    # Slurm replaces only the variables of devices that it knows.
    options = {"before": ["salloc", "--quiet", "-N2", "-n2"], "env": clean_environment(**{NAME: "a,b"})}
    assert shown(run_on(slurm, *FLAG, *SHOW, **options), NAME) == ["a", "a"]


def test_an_elastic_newcomer_gets_the_device_of_the_worker_that_died():
    code = f"""
    import halay.numpy as hvd
    hvd.init()

    @hvd.elastic.run
    def train(state):
        if os.environ["HALAY_WORKER"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        print(*hvd.allgather_object(os.environ["HALAY_WORKER"] + os.environ["{NAME}"]))

    train(hvd.elastic.ObjectState())
    """
    flags = ["-np", "2", "--min-np", "2", "--blacklist-cooldown-range", "0", "0"]
    result = run(*flags, *FLAG, f"{NAME}=a,b", *python(code))
    assert (result.returncode, result.stdout.count(b":1b 2a\n")) == (0, 2), result.stderr.decode()
