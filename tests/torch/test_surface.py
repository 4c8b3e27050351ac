"""What the import needs."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("package", ["halay", "horovod"])
def test_without_torch_the_import_says_what_to_install(package):
    script = f"import sys; sys.modules['torch'] = None; import {package}.torch"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stderr.endswith("ModuleNotFoundError: halay.torch needs PyTorch. Run `pip install torch`.\n")
