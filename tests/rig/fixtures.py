"""One cluster serves the whole session. It is reset after each test that uses it."""

import pytest

from tests.rig.cluster import Cluster


@pytest.fixture(scope="session")
def cluster():
    with Cluster(3) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def reset_rigs(request):
    rigs = [request.getfixturevalue(name) for name in ("cluster", "slurm") if name in request.fixturenames]
    yield
    for rig in rigs:
        rig.reset()
