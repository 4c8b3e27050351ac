"""The collectives on values, and what the import needs."""

import os
import subprocess
import sys

import pytest

from tests.keras.flavours import ALL, environment, hvd, on
from tests.keras.training import array


@on(*ALL)
def test_collectives_on_values():
    mine = float(hvd.rank() + 1)
    assert array(hvd.allreduce(mine)) == 1.5
    assert array(hvd.allreduce(mine, op=hvd.Sum, prescale_factor=2, compression=hvd.Compression.fp16)) == 6
    assert array(hvd.allgather([mine] * (hvd.rank() + 1), name="ragged")).tolist() == [1, 2, 2]
    assert array(hvd.broadcast([mine], 1)).tolist() == [2]
    assert array(hvd.reducescatter([mine, 2 * mine])).tolist() == [1.5 * mine]
    with pytest.raises(RuntimeError, match="BroadcastGlobalVariablesCallback"):
        hvd.broadcast_global_variables(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch", "jax"])
def test_one_back_end_needs_no_other_framework(name):
    missing = {"tensorflow", "torch", "jax"} - {name}
    script = f"""
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest, **more: None if name in {missing} else find(name, *rest, **more)
import horovod.keras as hvd
hvd.init()
hvd.DistributedOptimizer("adam")
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment(name), check=True)
