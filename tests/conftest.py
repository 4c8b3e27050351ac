"""`@pytest.mark.ranks(2, 3)` runs a test on every rank of a job of two, and again of three.

Each rank calls init() before the test and shutdown() after it. The processes are reused across tests. The test's
arguments must be picklable, as parameters and `tmp_path` are.

With `environments={"name": {"VARIABLE": "value"}}` the test runs once in each, in a job that has those variables.

With `@pytest.mark.transports` as well it runs on one host, on several with Gloo, and on several with MPI, or else on
those that the mark names. `--transport gloo` runs every other test of ranks on that one too.
"""

import inspect
import itertools
import signal

import pytest
from hypothesis import settings

from tests.pool import Pool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.rig.fixtures"]

_TRANSPORTS = ("memory", "gloo", "mpi")
_pools = {}


def pytest_addoption(parser):
    parser.addoption("--transport", choices=_TRANSPORTS, default="memory", help="for tests of ranks that name none")


def pytest_configure(config):
    # A shell's `&` ignores Ctrl-C, and every process that a test starts would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "ranks(*sizes, seconds=120, environments={}): run on every rank of a real job")
    config.addinivalue_line("markers", "transports(*names): run a test of ranks over each of these, or over all")


def _jobs(metafunc, sizes):
    """Slow are jobs of over three ranks beside smaller ones, and on several hosts all but the largest of the rest."""
    quick = [size for size in sizes if size <= 3] or sizes
    marker = metafunc.definition.get_closest_marker("transports")
    transports = (marker.args or _TRANSPORTS) if marker else [metafunc.config.getoption("transport")]
    for transport, size in itertools.product(transports, sizes):
        if transport == "memory":
            yield pytest.param(size, transport, id=f"np{size}", marks=[] if size in quick else [pytest.mark.slow])
        elif size == 1:
            if "memory" not in transports:
                yield pytest.param(size, transport, id="np1", marks=pytest.mark.skip("one rank has one host"))
        else:
            marks = [pytest.mark.slow] if size != max(quick) and "memory" in transports else []
            yield pytest.param(size, transport, id=f"np{size}-{transport}", marks=marks)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.fixturenames += ["_job_size", "_job_transport"]
        metafunc.parametrize(("_job_size", "_job_transport"), list(_jobs(metafunc, marker.args)))
        if environments := marker.kwargs.get("environments"):
            metafunc.fixturenames.append("_job_environment")
            values = [tuple(variables.items()) for variables in environments.values()]
            metafunc.parametrize("_job_environment", values, ids=list(environments))


def environment_of(item):
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    return chosen.get("_job_environment", ()), chosen.get("_job_transport", "memory")


def pytest_collection_modifyitems(items):
    """Tests that share an environment run together, so that each job starts once."""
    items.sort(key=lambda item: (environment_of(item)[0], _TRANSPORTS.index(environment_of(item)[1])))


def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    key = pyfuncitem.callspec.params["_job_size"], environment_of(pyfuncitem)
    for finished in [other for other in _pools if other[1] != key[1]]:
        _pools.pop(finished).close()
    if key not in _pools:
        _pools[key] = Pool(key[0], *key[1])
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    failures = _pools[key].run(pyfuncitem.obj, arguments, marker.kwargs.get("seconds", 120))
    print(_pools[key].new_output(), end="")
    if failures:
        _pools.pop(key).close(is_stuck=True)
        pytest.fail("\n".join(failures), pytrace=False)
    return True


def pytest_sessionfinish():
    while _pools:
        _pools.popitem()[1].close()
