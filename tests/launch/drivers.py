"""For tests whose body drives Ray, Spark or a kernel. It runs on a host of tests/rig, which has no route out."""

import importlib.util
import subprocess
import sys

import numpy as np

from tests.launch.jobs import clean_environment
from tests.pool import ROOT
from tests.requirements import unavailable
from tests.rig import layout

_SECONDS = 400
_ROWS = np.random.default_rng(0).normal(size=(24, 5))
_LABELS = _ROWS @ np.arange(5.0) > 0


def require_modules(*names):
    for name in names:
        if importlib.util.find_spec(name) is None:
            unavailable(f"{name} is not installed")


def environment_inside(**extra):
    """Whatever a program writes to its home or temporary folder ends with the cluster."""
    return clean_environment(PYTHONPATH=str(ROOT), HOME=layout.HOME, TMPDIR="/run", **extra)


def command_for(cluster, host, driver, *arguments):
    """`driver` is a function's full name, and `arguments` are literals."""
    code = f"import {driver.rpartition('.')[0]}; {driver}(*{arguments!r})"
    return [*cluster.prefix(host), sys.executable, "-c", code]


def drive(cluster, host, driver, *arguments, environment):
    """Its output is the test's own."""
    command = command_for(cluster, host, driver, *arguments)
    assert subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, timeout=_SECONDS).returncode == 0


def train(steps, share=slice(None), average=lambda gradient: gradient):
    """By default in a single process."""
    weights = np.zeros(5)
    for _ in range(steps):
        errors = 1 / (1 + np.exp(-_ROWS[share] @ weights)) - _LABELS[share]
        weights -= average(errors @ _ROWS[share] / len(errors))
    return weights


def train_together(steps):
    import halay.numpy as hvd

    hvd.init()
    weights = train(steps, slice(hvd.rank(), None, hvd.size()), hvd.allreduce)
    return weights, (hvd.rank(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank()), "torch" in sys.modules


def check_training(results, steps, places):
    """`results` are those of `train_together`. Only the first rank of each of several hosts needs PyTorch."""
    assert [place for _, place, _ in results] == places, results
    spans_hosts = places[0][2] < len(places)
    assert [has_torch for *_, has_torch in results] == [spans_hosts and place[1] == 0 for place in places], results
    for weights, *_ in results:
        np.testing.assert_allclose(weights, train(steps), rtol=1e-12)
