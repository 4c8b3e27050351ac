import os
import re
import subprocess
import sys

import pytest

from tests.keras.flavours import KERAS_3, environment
from tests.pool import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", KERAS_3)
def test_the_example_learns_the_digits(name):
    command = [sys.executable, "-m", "halay", "run", "-np", "2", sys.executable, ROOT / "examples/keras_fit.py"]
    result = subprocess.run(command, env=os.environ | environment(name), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    first, second = re.findall(r"Test accuracy: ([\d.]+)", result.stdout)
    assert first == second and float(first) > 0.85
