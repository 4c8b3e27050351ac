"""Horovod's PyTorch API."""

from halay.torch._compat import runs_eagerly as _runs_eagerly  # isort: skip (it checks for torch)

from halay._importing import without_collections as _without_collections

with _without_collections():
    from halay._api.basics import *  # noqa: F403
    from halay._api.handles import poll as poll
    from halay._api.handles import synchronize as synchronize
    from halay._api.messages import Messages as _Messages
    from halay._api.objects import allgather_object as allgather_object
    from halay._api.objects import broadcast_object as broadcast_object
    from halay._api.reductions import Reductions as _Reductions
    from halay._api.rooted import Rooted as _Rooted
    from halay._api.transfers import Transfers as _Transfers
    from halay._torch_backend import register as _register_backend
    from halay.torch import elastic as elastic
    from halay.torch._autograd import differentiable as _differentiable
    from halay.torch._broadcast_state import broadcast_optimizer_state as broadcast_optimizer_state
    from halay.torch._broadcast_state import broadcast_parameters as broadcast_parameters
    from halay.torch._compression import Compression as Compression
    from halay.torch._optimizer import DistributedOptimizer as DistributedOptimizer
    from halay.torch._reducer import join as join
    from halay.torch._sparse import sparse_allreduce_async as sparse_allreduce_async
    from halay.torch._sync_batch_norm import SyncBatchNorm as SyncBatchNorm

_register_backend()  # `import torch` has, unless it is old or told not to load extensions.

_reductions = _Reductions(_differentiable)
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

_transfers = _Transfers(_differentiable)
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

_rooted = _Rooted(_differentiable)
gather = _rooted.gather
gather_async = _rooted.gather_async
scatter = _rooted.scatter
scatter_async = _rooted.scatter_async
reduce = _rooted.reduce
reduce_async = _rooted.reduce_async

_messages = _Messages(_differentiable)
send = _messages.send
send_async = _messages.send_async
recv = _messages.recv
recv_async = _messages.recv_async

# torch.compile cannot trace a call that talks to other ranks.
for _function in (
    *(
        method
        for group in (_Reductions, _Transfers, _Rooted, _Messages)
        for name, method in vars(group).items()
        if name[0] != "_"
    ),
    *(allgather_object, broadcast_object, broadcast_optimizer_state, broadcast_parameters, sparse_allreduce_async),
    type(_differentiable).allreduce_one,
    *(barrier, join, poll, synchronize),  # noqa: F405
):
    _runs_eagerly(_function)
