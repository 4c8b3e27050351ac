"""Horovod's collectives on NumPy arrays."""

# ruff: noqa: F403, F405

from halay._importing import without_collections as _without_collections

with _without_collections():
    from halay._api.basics import *
    from halay._api.blocking import Blocking as _Blocking
    from halay._api.handles import poll, synchronize
    from halay._api.messages import Messages as _Messages
    from halay._api.objects import allgather_object, broadcast_object
    from halay._api.reductions import Reductions as _Reductions
    from halay._api.rooted import Rooted as _Rooted
    from halay._api.transfers import Transfers as _Transfers
    from halay.numpy import elastic
    from halay.numpy._arrays import ArrayAdapter as _ArrayAdapter
    from halay.numpy._compression import Compression

__all__ = [
    "Adasum", "Average", "Compression", "HorovodInternalError", "Max", "Min", "MismatchError", "ProcessSet", "Product",
    "Sum", "add_process_set", "allgather", "allgather_async", "allgather_object", "allreduce", "allreduce_",
    "allreduce_async", "allreduce_async_", "alltoall", "alltoall_async", "barrier", "broadcast", "broadcast_",
    "broadcast_async", "broadcast_async_", "broadcast_object", "ccl_built", "cross_rank", "cross_size", "cuda_built",
    "ddl_built", "elastic", "gather", "gather_async", "global_process_set", "gloo_built", "gloo_enabled",
    "grouped_allgather", "grouped_allgather_async", "grouped_allreduce", "grouped_allreduce_",
    "grouped_allreduce_async", "grouped_allreduce_async_", "grouped_reducescatter", "grouped_reducescatter_async",
    "init", "is_homogeneous", "is_initialized", "join", "local_rank", "local_size", "mpi_built", "mpi_enabled",
    "mpi_threads_supported", "nccl_built", "poll", "rank", "recv", "recv_async", "reduce", "reduce_async",
    "reducescatter", "reducescatter_async", "remove_process_set", "rocm_built", "scatter", "scatter_async", "send",
    "send_async", "shutdown", "size", "start_timeline", "stop_timeline", "synchronize",
]  # fmt: skip

_blocking = _Blocking(_ArrayAdapter())

_reductions = _Reductions(_blocking, __name__)
allreduce = _reductions.allreduce
allreduce_ = _reductions.allreduce_
allreduce_async = _reductions.allreduce_async
allreduce_async_ = _reductions.allreduce_async_
grouped_allreduce = _reductions.grouped_allreduce
grouped_allreduce_ = _reductions.grouped_allreduce_
grouped_allreduce_async = _reductions.grouped_allreduce_async
grouped_allreduce_async_ = _reductions.grouped_allreduce_async_
reducescatter = _reductions.reducescatter
reducescatter_async = _reductions.reducescatter_async
grouped_reducescatter = _reductions.grouped_reducescatter
grouped_reducescatter_async = _reductions.grouped_reducescatter_async

_transfers = _Transfers(_blocking, __name__)
allgather = _transfers.allgather
allgather_async = _transfers.allgather_async
grouped_allgather = _transfers.grouped_allgather
grouped_allgather_async = _transfers.grouped_allgather_async
broadcast = _transfers.broadcast
broadcast_ = _transfers.broadcast_
broadcast_async = _transfers.broadcast_async
broadcast_async_ = _transfers.broadcast_async_
alltoall = _transfers.alltoall
alltoall_async = _transfers.alltoall_async

_rooted = _Rooted(_blocking, __name__)
gather = _rooted.gather
gather_async = _rooted.gather_async
scatter = _rooted.scatter
scatter_async = _rooted.scatter_async
reduce = _rooted.reduce
reduce_async = _rooted.reduce_async

_messages = _Messages(_blocking, __name__)
send = _messages.send
send_async = _messages.send_async
recv = _messages.recv
recv_async = _messages.recv_async
