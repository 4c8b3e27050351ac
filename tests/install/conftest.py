import functools
import shutil
import sys

import pytest

from tests.install.venvs import Venv, output
from tests.pool import ROOT


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the sdist, which lies beside it, so that a file which that lacks shows here."""
    folder = tmp_path_factory.mktemp("dist")
    output(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def sdist(wheel):
    (path,) = wheel.parent.glob("*.tar.gz")
    return path


@pytest.fixture
def install(tmp_path):
    yield functools.partial(Venv, tmp_path)
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # pytest would keep gigabytes.
