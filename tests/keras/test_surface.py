"""Horovod's names and parameters, and the collectives on values."""

import importlib
import inspect
import os
import subprocess
import sys

import pytest

from halay._api import basics
from tests.keras.flavours import ALL, ON_TENSORFLOW, environment, hvd, on
from tests.keras.training import array

COMMON = "optimizer name device_dense device_sparse compression sparse_as_dense gradient_predivide_factor op"
ACCUMULATION = "backward_passes_per_step average_aggregated_gradients"
KERAS = {
    "DistributedOptimizer": f"{COMMON} num_groups groups {ACCUMULATION} process_set scale_local_gradients",
    "PartialDistributedOptimizer": f"{COMMON} groups process_set local_layers scale_local_gradients",
    "allgather": "value name",
    "allreduce": "value name average prescale_factor postscale_factor op compression",
    "broadcast": "value root_rank name",
    "broadcast_global_variables": "root_rank",
    "broadcast_variables": "variables root_rank",
    "load_model": "filepath custom_optimizers custom_objects compression legacy_opts",
    "reducescatter": "value name op",
}
CALLBACKS = {
    "BestModelCheckpoint": "monitor verbose mode save_freq filepath",
    "BroadcastGlobalVariablesCallback": "root_rank device local_variables",
    "LearningRateScheduleCallback": (
        "initial_lr multiplier start_epoch end_epoch staircase momentum_correction steps_per_epoch"
    ),
    "LearningRateWarmupCallback": "initial_lr warmup_epochs momentum_correction steps_per_epoch verbose",
    "MetricAverageCallback": "device",
}
ELASTIC = {
    "CommitStateCallback": "state batches_per_commit",
    "KerasState": "model optimizer kwargs",
    "UpdateBatchStateCallback": "state",
    "UpdateEpochStateCallback": "state",
    "run": "func",
}
PARAMETERS = {
    "keras.elastic": ELASTIC,
    "tensorflow.keras.elastic": ELASTIC,
    "keras": KERAS,
    "keras.callbacks": CALLBACKS,
    "tensorflow.keras": KERAS
    | {"DistributedOptimizer": f"{COMMON} {ACCUMULATION} num_groups groups process_set scale_local_gradients"},
    "tensorflow.keras.callbacks": CALLBACKS
    | {"BestModelCheckpoint": "monitor verbose save_weights_only mode save_freq filepath"},
}


def check_binding(path):
    for name in (path, f"{path}.callbacks", f"{path}.elastic"):
        ours, theirs = (importlib.import_module(f"{package}.{name}") for package in ("halay", "horovod"))
        for member, parameters in PARAMETERS[name].items():
            assert list(inspect.signature(getattr(ours, member)).parameters) == parameters.split()
            assert getattr(theirs, member) is getattr(ours, member)
    names = {name for name in vars(importlib.import_module(f"halay.{path}")) if name[0] != "_"}
    assert names == {*KERAS, *basics.__all__, "Compression", "callbacks", "elastic"}


@on(*ALL)
def test_keras():
    check_binding("keras")


@on(*ON_TENSORFLOW)
def test_tensorflow_keras():
    check_binding("tensorflow.keras")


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
