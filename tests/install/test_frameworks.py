"""A framework that is missing or too old is refused, with the fix."""

import os
import sys
import tomllib
import types

import pytest

from halay._importing import FRAMEWORKS, require
from tests.install.venvs import attempt
from tests.pool import ROOT


def test_the_extras_ask_for_the_oldest_versions_that_work():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    asked = {each for extra in extras.values() for each in extra if each.partition(">=")[0] in FRAMEWORKS}
    assert asked == {f"{module}>={oldest}" for module, (_, oldest) in FRAMEWORKS.items()}


@pytest.mark.parametrize("module", ["torch", "tensorflow", "jax"])
def test_a_binding_refuses_an_old_framework(tmp_path, module):
    (tmp_path / f"{module}.py").write_text("__version__ = '0.9.1'")
    said = attempt(sys.executable, "-c", f"import halay.{module}", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert said.stderr.endswith(f"or later, and this is 0.9.1. Run `pip install --upgrade {module}`.\n")


@pytest.mark.parametrize("version", ["2.8.0", "2.8.0a0+5228986c39.nv25.05", "2.10.0.dev20260101+cpu", "3.0"])
def test_versions_are_compared_as_numbers(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "torch", torch := types.SimpleNamespace(__version__=version))
    assert require("torch", "This", oldest="2.8") is torch
    with pytest.raises(ImportError, match="This needs PyTorch 3.1 or later"):
        require("torch", "This", oldest="3.1")


def test_the_upgrade_names_the_distribution_that_is_installed(monkeypatch, tmp_path):
    (record := tmp_path / "tensorflow_cpu-2.0.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: tensorflow-cpu\nVersion: 2.0.0\n")
    (record / "top_level.txt").write_text("tensorflow\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorflow", types.SimpleNamespace(__version__="2.0.0"))
    with pytest.raises(ImportError, match="`pip install --upgrade tensorflow-cpu`"):
        require("tensorflow", "This")


def test_a_mere_folder_of_that_name_is_no_framework(tmp_path):
    (tmp_path / "jax").mkdir()
    code = f"from halay._importing import require; import sys; sys.path[:] = [{str(tmp_path)!r}]; require('jax', 'It')"
    assert attempt(sys.executable, "-c", code).stderr.endswith("It needs JAX. Run `pip install jax`.\n")


def test_what_a_framework_itself_lacks_is_not_blamed_on_it(monkeypatch, tmp_path):
    (tmp_path / "jax.py").write_text("import no_such_module")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    with pytest.raises(ModuleNotFoundError, match="No module named 'no_such_module'"):
        require("jax", "This")
