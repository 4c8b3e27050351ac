"""A vendor's own type of device with its own back end, in a real job."""

import sys
from pathlib import Path

import pytest

from tests.launch.jobs import clean_environment, output_of, run


@pytest.mark.slow
def test_a_vendors_back_end_carries_its_devices_tensors():
    command = [sys.executable, "-m", "tests.devices.vendor_rank"]
    options = {"env": clean_environment(HALAY_DEVICE_BACKENDS="acme:acme-ccl"), "cwd": Path(__file__).parents[2]}
    result = run("-np", "2", "--visible-devices-env", "ACME_VISIBLE_DEVICES", *command, **options)
    assert result.returncode == 0, result.stderr.decode()
    # What the back end was asked to do for the collectives, and then for the optimizer.
    calls = [b"allgather allreduce alltoall_base broadcast reduce_scatter", b"allreduce"]
    assert output_of(0, result.stdout) == output_of(1, result.stdout) == calls
