"""What the import says when a part is missing."""

import os
import subprocess
import sys

import pytest

from tests.keras.flavours import KERAS_3, environment


@pytest.mark.parametrize("missing", ["keras", *KERAS_3])
def test_a_missing_package_is_named(missing):
    script = f"""
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest, **more: None if name == {missing!r} else find(name, *rest, **more)
import halay.keras
"""
    variables = os.environ | environment("torch" if missing == "keras" else missing)
    ran = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, timeout=120)
    assert f"Run `pip install {missing}`" in ran.stderr.splitlines()[-1]
