"""`@pytest.mark.ranks(2, 3)` runs a test on every rank of a job of two, and again of three.

Each rank calls init() before the test and shutdown() after it. The processes are reused across tests. The test's
arguments must be picklable, as parameters and `tmp_path` are.
"""

import inspect

import pytest
from hypothesis import settings

from tests.pool import Pool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_pools = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, seconds=120): run the test on every rank of a real job")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.fixturenames.append("_job_size")
        metafunc.parametrize("_job_size", marker.args, ids=[f"np{size}" for size in marker.args])


def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    size = pyfuncitem.callspec.params["_job_size"]
    if size not in _pools:
        _pools[size] = Pool(size)
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    failures = _pools[size].run(pyfuncitem.obj, arguments, marker.kwargs.get("seconds", 120))
    print(_pools[size].new_output(), end="")
    if failures:
        _pools.pop(size).close(is_stuck=True)
        pytest.fail("\n".join(failures), pytrace=False)
    return True


def pytest_sessionfinish():
    while _pools:
        _pools.popitem()[1].close()
