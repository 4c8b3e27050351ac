"""The distribution, as a user installs it."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.pool import ROOT

SCRIPT = "import halay.numpy as hvd; hvd.init(); print(hvd.allreduce(hvd.rank() + 1, op=hvd.Sum))"


def output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that a file which that lacks shows here."""
    folder = tmp_path_factory.mktemp("dist")
    result = output(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    (path,) = folder.glob("*.whl")
    return path


def test_one_wheel_serves_every_python(wheel):
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    assert {"halay/_native.abi3.so", "halay/py.typed", "horovod/torch/__init__.py"} <= set(names)
    required = [line.split()[1] for line in metadata.splitlines() if "Requires-Dist" in line and "extra" not in line]
    assert [requirement.split(">")[0] for requirement in required] == ["numpy", "cloudpickle", "PyYAML"]


@pytest.mark.slow
def test_the_wheel_runs_a_job_with_no_framework(wheel, tmp_path):
    programs = tmp_path / "venv" / "bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run([programs / "pip", "install", "--quiet", wheel], check=True)
    assert output(programs / "horovodrun", "-np", "2", programs / "python", "-c", SCRIPT).stdout.count(":3\n") == 2
    assert "[ ] PyTorch" in output(programs / "horovodrun", "--check-build").stdout
    assert "pip install torch" in output(programs / "python", "-c", "import horovod.torch").stderr


@pytest.mark.parametrize("module", ["halay.numpy", "horovod"])
def test_the_old_distribution_is_reported_with_the_fix(tmp_path, module):
    command = (sys.executable, "-c", f"import {module}")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert output(*command, env=environment).stderr == ""
    (tmp_path / "horovod-0.28.1.dist-info").mkdir()
    message = output(*command, env=environment).stderr
    assert "horovod-0.28.1.dist-info" in message and "pip uninstall -y horovod halay" in message


def test_a_binding_loads_no_other_framework_and_no_launcher():
    code = "import sys, horovod, halay.numpy; print({'torch', 'halay._launch', 'yaml'} & set(sys.modules))"
    assert output(sys.executable, "-c", code).stdout == "set()\n"
