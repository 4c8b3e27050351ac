"""The class that torch.distributed calls, from Python and from C++. The names of its methods are torch's."""

# torch's stubs list overloads, which one Python method serves.
# mypy: disable-error-code="override, assignment, call-arg"

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halay._runtime.group import Group, Invitation
from halay._torch_backend import NAME
from halay._transport.interface import Cause
from halay.torch._c10d import requests, sparse
from halay.torch._c10d.caller import Caller
from halay.torch._c10d.work import Several, Work

Tensors = Sequence[Tensor]

# The store of the last default group. If rank 0 closed its server with the group, a quicker rank that makes the next
# default group could connect to it just before, and fail.
_last_store: list[object] = []


class ProcessGroup(dist.ProcessGroup):
    # torch asks these of what `_get_backend` returns.
    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        is_default = not options.global_ranks_in_group
        ranks = tuple(options.global_ranks_in_group or range(options.group_size))
        self._name: str = options.group_id
        self._description, self._store = "undefined", options.store
        name, seconds = None if is_default else self._name, _seconds(options.timeout)
        self._group = Group(Invitation(self._store, ranks, options.group_rank, name, seconds))
        self._caller = Caller(self._group)
        self._call = self._caller.collective
        if is_default:
            _last_store[:] = [self._store]

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensor = _only(tensors)
        if tensor.is_sparse:
            return self._call("all_reduce", opts, [tensor], sparse.all_reduce, tensor, opts)
        return self._call("all_reduce", opts, [tensor], requests.all_reduce, [tensor], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._call("all_reduce_coalesced", opts, tensors, requests.all_reduce, tensors, opts)

    def reduce(self, tensors: Tensors | Tensor, opts: Any = None, op: Any = None) -> Work:
        tensor, how = _only(tensors), op if isinstance(opts, int) else opts
        return self._call("reduce", opts, [tensor], requests.all_reduce, [tensor], how, _root(opts))

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensor = _only(tensors)
        return self._call("broadcast", opts, [tensor], requests.broadcast, tensor, _root(opts))

    def allgather(self, output_tensors: Any, input_tensors: Tensors | Tensor, opts: Any = None) -> Work:
        outputs = _only_list(output_tensors)
        return self._call("all_gather", opts, outputs, requests.all_gather, outputs, _only(input_tensors))

    def allgather_coalesced(self, output_lists: Sequence[Tensors], input_list: Tensors, opts: Any = None) -> Work:
        results = [output for outputs in output_lists for output in outputs]
        return self._call(
            "all_gather_coalesced", opts, results, requests.all_gather_coalesced, output_lists, input_list
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._call("all_gather_single", opts, outputs, requests.all_gather_single, outputs, inputs)

    def reduce_scatter(self, output_tensors: Tensors | Tensor, input_tensors: Any, opts: Any = None) -> Work:
        output, inputs = _only(output_tensors), _only_list(input_tensors)
        return self._call("reduce_scatter", opts, [output], requests.reduce_scatter, output, inputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._call("reduce_scatter_single", opts, outputs, requests.reduce_scatter_single, outputs, inputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        arguments = (output, input, output_split_sizes, input_split_sizes)
        return self._call("all_to_all_single", opts, [output], requests.all_to_all_single, *arguments)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        return self._call("all_to_all", opts, output_tensors, requests.all_to_all, output_tensors, input_tensors)

    def gather(self, output_tensors: Any, input_tensors: Tensors | Tensor, opts: Any = None) -> Work:
        outputs = _only_list(output_tensors) if _root(opts) == self.rank() else []
        return self._call("gather", opts, outputs, requests.gather, outputs, _only(input_tensors), _root(opts))

    def scatter(self, output_tensors: Tensors | Tensor, input_tensors: Any, opts: Any = None) -> Work:
        output, inputs = _only(output_tensors), _only_list(input_tensors) if _root(opts) == self.rank() else []
        return self._call("scatter", opts, [output], requests.scatter, output, inputs, _root(opts))

    def barrier(self, opts: Any = None) -> Work:
        return self._call("barrier", opts, [], requests.barrier)

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._caller.send(_only(tensors), dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._caller.receive(_only(tensors), srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._caller.receive(_only(tensors), None, tag)

    # The names that earlier releases of torch use.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: torch.device) -> None:
        self._caller.batch = []

    def _end_coalescing(self, device: torch.device) -> Several:
        works, self._caller.batch = self._caller.batch, None
        return Several(works or [])

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_time_limit(_seconds(timeout))

    def shutdown(self) -> None:
        try:
            if not self._group.is_forked:
                self._caller.drain()
        finally:
            self._store = None
            self._group.close(Cause.SHUT_DOWN)

    def abort(self) -> None:
        self._store = None
        self._group.close(Cause.SHUT_DOWN)

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:
        return NAME

    # The base class keeps these in its back ends, of which this has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _only(tensors: Tensors | Tensor) -> Tensor:
    """A group's methods take a tensor, or a list with a tensor for each of the process's GPUs."""
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"A rank takes part with one tensor, not {len(tensors)}. For several, use a coalesced call.")
    return tensors[0]


def _only_list(lists: Any) -> Tensors:
    tensors: Tensors = lists[0] if len(lists) == 1 and not isinstance(lists[0], Tensor) else lists
    return tensors


def _root(opts: Any) -> int:
    """A group's methods also take the bare rank."""
    return int(getattr(opts, "rootRank", opts or 0))


def _seconds(timeout: timedelta) -> float:
    return timeout.total_seconds() if timeout > timedelta(0) else float("inf")
