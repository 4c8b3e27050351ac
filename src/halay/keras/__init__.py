"""Horovod's Keras API, for Keras 3 on TensorFlow, PyTorch or JAX, and for tf_keras with TF_USE_LEGACY_KERAS=1."""

# ruff: noqa: F403, F405

import typing as _typing

from halay._api.basics import *
from halay._keras.api import Api as _Api
from halay.keras import _backend, callbacks, elastic
from halay.keras._optimizer import DistributedOptimizer

__all__ = [
    "Adasum", "Average", "Compression", "DistributedOptimizer", "HorovodInternalError", "Max", "Min", "MismatchError",
    "PartialDistributedOptimizer", "ProcessSet", "Product", "Sum", "add_process_set", "allgather", "allreduce",
    "barrier", "broadcast", "broadcast_global_variables", "broadcast_variables", "callbacks", "ccl_built", "cross_rank",
    "cross_size", "cuda_built", "ddl_built", "elastic", "global_process_set", "gloo_built", "gloo_enabled", "init",
    "is_homogeneous", "is_initialized", "join", "load_model", "local_rank", "local_size", "mpi_built", "mpi_enabled",
    "mpi_threads_supported", "nccl_built", "rank", "reducescatter", "remove_process_set", "rocm_built", "shutdown",
    "size", "start_timeline", "stop_timeline",
]  # fmt: skip

if _typing.TYPE_CHECKING:  # Each back end's has the same members.
    from halay.tensorflow import Compression
else:
    Compression = _backend.backend.collectives.Compression
if _backend.backend.collectives.__name__ == "halay.jax":  # These must wait for the computations in flight.
    from halay.jax import add_process_set, barrier, init, join, remove_process_set, shutdown

_api = _Api(_backend.backend, __name__)
PartialDistributedOptimizer = _api.PartialDistributedOptimizer
allgather = _api.allgather
allreduce = _api.allreduce
broadcast = _api.broadcast
broadcast_global_variables = _api.broadcast_global_variables
broadcast_variables = _api.broadcast_variables
load_model = _api.load_model
reducescatter = _api.reducescatter
