import pytest

from tests.cluster.site import Site, require_local_clusters


@pytest.fixture
def site(tmp_path):
    require_local_clusters()
    with Site(tmp_path) as site:
        yield site
