"""One wheel, with the oldest and the newest of what it supports. conda-forge has them all, for the CPU."""

import pytest

pytestmark = pytest.mark.slow

OLDEST = ["python=3.11", "numpy=1.24", "cloudpickle=2.2", "pyyaml=6.0", "pytorch=2.1.0=cpu_generic*"]


def test_the_oldest_python_numpy_and_torch(wheel, install, cluster):
    venv = install(wheel, from_conda=OLDEST)
    venv.check_job("with_torch.py")
    venv.check_job("with_torch.py", "-H", "node1.test,node2.test", prefix=cluster.prefix(), hosts=2)

    script = "import halay.torch, torch; torch.distributed.init_process_group('halay')"
    assert "needs PyTorch 2.4 or later" in venv.attempt("horovodrun", "-np", "1", "python", "-c", script).stderr
    (venv.folder / "plain.py").write_text("import torch")
    assert (
        "needs PyTorch 2.8 or later" in venv.attempt("halay", "run", "-np", "2", "--auto", "python", "plain.py").stderr
    )


def test_the_newest_python(wheel, install):
    install(wheel, from_conda=["python=3.15"]).check_job("with_numpy.py")
