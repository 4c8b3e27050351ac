"""Each rig serves the whole session, and is reset after each test that uses it."""

import pytest

from tests.rig.cluster import Cluster
from tests.rig.slurm import Slurm


@pytest.fixture(scope="session")
def cluster():
    with Cluster(3) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def slurm():
    """It has a cluster of its own, so that no other test's cut marks a node as down. node3.test is not a Slurm node."""
    with Cluster(3) as cluster:
        yield Slurm(cluster)


@pytest.fixture(autouse=True)
def reset_rigs(request):
    rigs = [request.getfixturevalue(name) for name in ("cluster", "slurm") if name in request.fixturenames]
    yield
    for rig in rigs:
        rig.reset()
