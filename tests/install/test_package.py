"""The distribution, as a user installs it."""

import os
import sys
import tarfile
import zipfile

import pytest

from tests.install.venvs import attempt, output
from tests.pool import ROOT


@pytest.mark.slow
def test_the_sdist_has_what_its_readme_points_to(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"examples/torch_digits.py", "docs/commands.md", "CONTRIBUTING.md"} <= names


def test_one_wheel_serves_every_python(wheel):
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    assert {"halay/_native.abi3.so", "halay/py.typed", "horovod/py.typed", "horovod/torch/__init__.py"} <= set(names)
    required = [line.split()[1] for line in metadata.splitlines() if "Requires-Dist" in line and "extra" not in line]
    assert [requirement.split(">")[0] for requirement in required] == ["numpy", "cloudpickle", "PyYAML"]


@pytest.mark.slow
def test_the_wheel_runs_a_job_and_says_what_more_to_install(wheel, install):
    venv = install(wheel)
    venv.check_job("with_numpy.py")
    assert "[ ] PyTorch" in venv.output("horovodrun", "--check-build")
    for name in ("torch", "tensorflow", "keras", "ray"):
        assert f"pip install {name}" in venv.attempt("python", "-c", f"import horovod.{name}").stderr.splitlines()[-1]
    for name, package in {"jax": "jax", "spark": "pyspark"}.items():
        assert f"pip install {package}" in venv.attempt("python", "-c", f"import halay.{name}").stderr.splitlines()[-1]
    for command, extra in {"demo": "demo", "console": "cluster"}.items():
        refusal = venv.attempt("halay", command)
        assert refusal.returncode and f".[{extra}]" in refusal.stderr and "Traceback" not in refusal.stderr


@pytest.mark.slow
def test_the_sdist_runs_a_job(sdist, install):
    install(sdist).check_job("with_numpy.py")


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_a_git_url_runs_a_job(install):
    install(f"git+{ROOT.as_uri()}").check_job("with_numpy.py")


@pytest.mark.parametrize("module", ["halay.numpy", "horovod"])
def test_the_old_distribution_is_reported_with_the_fix(tmp_path, module):
    command = (sys.executable, "-c", f"import {module}")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert attempt(*command, env=environment).stderr == ""
    (tmp_path / "horovod-0.28.1.dist-info").mkdir()
    message = attempt(*command, env=environment).stderr
    assert "horovod-0.28.1.dist-info" in message and "pip uninstall -y horovod halay" in message


def test_a_binding_loads_no_other_framework_and_no_launcher():
    code = "import sys, horovod, halay.numpy; print({'torch', 'halay._launch', 'yaml'} & set(sys.modules))"
    assert output(sys.executable, "-c", code) == "set()\n"
