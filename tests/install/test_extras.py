"""Each extra, alone in a clean environment, does its job."""

import tomllib

import pytest

from tests.cluster.site import require_local_clusters
from tests.install.venvs import JOBS
from tests.pool import ROOT
from tests.requirements import require_programs
from tests.rig.cluster import Cluster

pytestmark = pytest.mark.slow

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
TWO_HOSTS = ("-H", "node1.test,node2.test")


@pytest.fixture
def extra(wheel, install):
    return lambda name: install(f"halay[{name}] @ {wheel.as_uri()}")


def test_torch_and_its_other_names(extra, cluster):
    assert EXTRAS["torch"] == EXTRAS["pytorch"] == EXTRAS["gloo"]
    venv = extra("torch")
    venv.check_job("with_torch.py")
    venv.check_job("with_numpy.py", *TWO_HOSTS, prefix=cluster.prefix(), hosts=2)


def test_tensorflow_and_keras(extra):
    """TensorFlow brings Keras, so the two come to the same."""
    assert set(EXTRAS["tensorflow"]) < set(EXTRAS["keras"])
    venv = extra("tensorflow")
    venv.check_job("with_tensorflow.py")
    venv.check_job("with_keras.py")


def test_jax(extra):
    extra("jax").check_job("with_jax.py")


def test_mpi(extra):
    require_programs("mpirun.openmpi")
    with Cluster(2, plain=True) as cluster:
        extra("mpi").check_job("with_numpy.py", "--mpi", "--tcp", *TWO_HOSTS, prefix=cluster.prefix(), hosts=2)


def test_demo(extra):
    assert "accuracy" in extra("demo").output("halay", "demo", "-np", "2", "--epochs", "1").lower()


def test_bench(extra, cluster, tmp_path):
    require_programs("mpirun.mpich")
    flags = ["--parts=allreduce", "--peers=gloo,mpich", "--sizes=4", "--repeats=1", "--plot=plot.svg"]
    extra("bench").output(*cluster.prefix(), "halay", "bench", *flags)
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_ray(extra, cluster):
    venv = extra("ray")
    venv.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_memory_monitor_refresh_ms": "0", "TMPDIR": "/run"}
    assert "[3, 3]" in venv.output(*cluster.prefix(), "python", JOBS / "on_ray.py")


def test_spark(extra, cluster):
    require_programs("java")
    venv = extra("spark")
    venv.environment["SPARK_LOCAL_IP"] = cluster.address()
    assert "[3, 3]" in venv.output(*cluster.prefix(), "python", JOBS / "on_spark.py")


def test_cluster(extra, cluster):
    require_local_clusters()
    venv = extra("cluster")
    venv.output("python", "-c", "import halay._cluster.kubernetes.provider")
    said = venv.output(*cluster.prefix(), "python", JOBS / "in_console.py")
    assert said.count("right on 1") == 2
