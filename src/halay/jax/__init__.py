"""Collectives on pytrees for JAX, and an Optax transformation that averages gradients."""

# ruff: noqa: F403, F405

from halay.jax import _compat  # noqa: F401  # isort: skip (it checks for JAX)

from halay._api.basics import *
from halay.jax import elastic
from halay.jax._collectives import allgather, allreduce, alltoall, broadcast, reducescatter
from halay.jax._compression import Compression
from halay.jax._job import (
    add_process_set,
    allgather_object,
    barrier,
    broadcast_object,
    init,
    join,
    remove_process_set,
    shutdown,
)
from halay.jax._optimizer import DistributedOptimizer, allreduce_gradients
from halay.jax._order import synchronized

__all__ = [
    "Adasum", "Average", "Compression", "DistributedOptimizer", "HorovodInternalError", "Max", "Min", "MismatchError",
    "ProcessSet", "Product", "Sum", "add_process_set", "allgather", "allgather_object", "allreduce",
    "allreduce_gradients", "alltoall", "barrier", "broadcast", "broadcast_object", "ccl_built", "cross_rank",
    "cross_size", "cuda_built", "ddl_built", "elastic", "global_process_set", "gloo_built", "gloo_enabled", "init",
    "is_homogeneous", "is_initialized", "join", "local_rank", "local_size", "mpi_built", "mpi_enabled",
    "mpi_threads_supported", "nccl_built", "rank", "reducescatter", "remove_process_set", "rocm_built", "shutdown",
    "size", "start_timeline", "stop_timeline", "synchronized",
]  # fmt: skip
