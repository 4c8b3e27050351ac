"""What a build lacks is named, with its fix, before anything is downloaded."""

import os
import shutil
import sys

import pytest

from tests.install.venvs import attempt
from tests.pool import ROOT
from tests.requirements import require_programs


def refusal_of_setup(prelude="", **variables):
    """Asking for the version is the least that pip does."""
    code = f"import runpy, setuptools.command.build_ext, sys, sysconfig\n{prelude}\nrunpy.run_path('setup.py')"
    result = attempt(sys.executable, "-c", code, "--version", cwd=ROOT, env=os.environ | variables)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()


def test_no_compiler():
    cause, fix = refusal_of_setup(CC="no-such-cc")
    assert cause == "no-such-cc: No such file or directory" and "C compiler" in fix and "apt install gcc" in fix


def test_no_c_library():
    *cause, fix = refusal_of_setup(CFLAGS="-nostdinc")
    assert "stdio.h" in "".join(cause) and "libc6-dev" in fix


def test_no_python_headers():
    *cause, fix = refusal_of_setup("sysconfig.get_path = lambda name: '/nowhere'")
    assert "Python.h" in "".join(cause) and f"apt install python3.{sys.version_info.minor}-dev" in fix


@pytest.mark.parametrize(
    ("prelude", "words"),
    [("sys.platform = 'darwin'", "only on Linux"), ("sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", "the GIL")],
)
def test_a_python_that_cannot_run_halay(prelude, words):
    (line,) = refusal_of_setup(prelude)
    assert words in line


@pytest.mark.parametrize(
    ("change", "words"),
    [("sys.modules['ensurepip'] = None", "-venv"), ("sys.version_info = (3, 10, 0)", "Python 3.11 or later")],
)
def test_make_checks_its_python(tmp_path, change, words):
    require_programs("make")
    for name in ("Makefile", "pyproject.toml", "setup.py", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; {change}")
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)}
    result = attempt("make", "demo", f"PYTHON={sys.executable}", cwd=tmp_path, env=environment)
    assert result.returncode and words in result.stdout and not (tmp_path / ".venv").exists()
