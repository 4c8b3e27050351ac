"""Keras trains through a back end, whichever framework is beneath it."""

import pytest

from tests.devices.path import ENVIRONMENT, launches
from tests.keras import flavours, test_optimizer


@pytest.mark.slow
@pytest.mark.ranks(2, seconds=300, environments={n: flavours.environment(n) | ENVIRONMENT for n in flavours.ALL})
def test_fit():
    with launches() as names:
        test_optimizer.test_fit({})
    assert "allreduce" in names
