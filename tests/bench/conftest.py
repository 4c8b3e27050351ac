import subprocess

import pytest

from tests.requirements import unavailable

_NO_ROUTE_OUT = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(scope="session")
def isolated():
    """A prefix that runs a command with loopback alone, since MPI probes addresses by itself."""
    for unshare in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        try:
            subprocess.run([*unshare, *_NO_ROUTE_OUT, "true"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return [*unshare, *_NO_ROUTE_OUT]
    unavailable("can't make a network namespace with `unshare` and `ip`")
