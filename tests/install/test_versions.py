"""One wheel, with the oldest and the newest of what it supports. conda-forge has them all, for the CPU."""

import pytest

from tests.install.venvs import Venv, output

pytestmark = pytest.mark.slow

OLDEST = ["python=3.11", "numpy=1.24", "cloudpickle=2.2", "pyyaml=6.0", "pytorch=2.1.0=cpu_generic*"]


def test_the_oldest_python_numpy_and_torch(wheel, install, cluster):
    venv = install(wheel, from_conda=OLDEST)
    venv.check_job("with_torch.py")
    venv.check_job("with_torch.py", "-H", "node1.test,node2.test", prefix=cluster.prefix(), hosts=2)

    script = "import halay.torch, torch; torch.distributed.init_process_group('halay')"
    assert "needs PyTorch 2.7 or later" in venv.attempt("horovodrun", "-np", "1", "python", "-c", script).stderr
    (venv.folder / "plain.py").write_text("import torch")
    alone = venv.attempt("halay", "run", "-np", "2", "--auto", "python", "plain.py")
    assert alone.returncode == 0 and "needs PyTorch 2.8 or later" in alone.stderr


def test_the_newest_python_runs_our_wheel_and_builds_one_for_ours(wheel, sdist, install, tmp_path):
    newest = install(wheel, from_conda=["python=3.15"])
    newest.check_job("with_numpy.py")

    output(newest.python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", tmp_path / "back", sdist)
    Venv(tmp_path / "back", *tmp_path.glob("back/*.whl")).check_job("with_numpy.py")
