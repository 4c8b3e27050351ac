"""Horovod's TensorFlow API."""

from halay.tensorflow import _compat  # noqa: F401  # isort: skip (it checks for TensorFlow)

import typing as _typing

from halay._importing import without_collections as _without_collections

with _without_collections():
    # By name: a type checker would keep the shared `barrier` and `join`.
    from halay._api.basics import (
        Adasum,
        Average,
        HorovodInternalError,
        Max,
        Min,
        MismatchError,
        ProcessSet,
        Product,
        Sum,
        add_process_set,
        ccl_built,
        cross_rank,
        cross_size,
        cuda_built,
        ddl_built,
        global_process_set,
        gloo_built,
        gloo_enabled,
        init,
        is_homogeneous,
        is_initialized,
        local_rank,
        local_size,
        mpi_built,
        mpi_enabled,
        mpi_threads_supported,
        nccl_built,
        rank,
        remove_process_set,
        rocm_built,
        shutdown,
        size,
        start_timeline,
        stop_timeline,
    )
    from halay.tensorflow import elastic
    from halay.tensorflow._collectives import (
        allgather,
        allreduce,
        alltoall,
        barrier,
        broadcast,
        grouped_allgather,
        grouped_allreduce,
        grouped_reducescatter,
        join,
        local_rank_op,
        local_size_op,
        process_set_included_op,
        rank_op,
        reducescatter,
        size_op,
    )
    from halay.tensorflow._compression import Compression
    from halay.tensorflow._objects import allgather_object, broadcast_object, broadcast_object_fn
    from halay.tensorflow._optimizer import DistributedOptimizer
    from halay.tensorflow._tape import DistributedGradientTape, PartialDistributedGradientTape
    from halay.tensorflow._variables import (
        BroadcastGlobalVariablesHook,
        broadcast_,
        broadcast_global_variables,
        broadcast_variables,
    )

__all__ = [
    "Adasum", "Average", "BroadcastGlobalVariablesHook", "Compression", "DistributedGradientTape",
    "DistributedOptimizer", "HorovodInternalError", "Max", "Min", "MismatchError", "PartialDistributedGradientTape",
    "ProcessSet", "Product", "Sum", "SyncBatchNormalization", "add_process_set", "allgather", "allgather_object",
    "allreduce", "alltoall", "barrier", "broadcast", "broadcast_", "broadcast_global_variables", "broadcast_object",
    "broadcast_object_fn", "broadcast_variables", "ccl_built", "cross_rank", "cross_size", "cuda_built", "ddl_built",
    "elastic", "global_process_set", "gloo_built", "gloo_enabled", "grouped_allgather", "grouped_allreduce",
    "grouped_reducescatter", "init", "is_homogeneous", "is_initialized", "join", "local_rank", "local_rank_op",
    "local_size", "local_size_op", "mpi_built", "mpi_enabled", "mpi_threads_supported", "nccl_built",
    "process_set_included_op", "rank", "rank_op", "reducescatter", "remove_process_set", "rocm_built", "shutdown",
    "size", "size_op", "start_timeline", "stop_timeline",
]  # fmt: skip

if _typing.TYPE_CHECKING:
    from halay.tensorflow.keras._sync_batch_norm import SyncBatchNormalization
else:

    def __getattr__(name: str) -> object:
        """The layer loads on first use, because loading it chooses a Keras."""
        if name == "SyncBatchNormalization":
            from halay.tensorflow.keras._sync_batch_norm import SyncBatchNormalization

            return SyncBatchNormalization
        raise AttributeError(f"module 'halay.tensorflow' has no attribute {name!r}")
