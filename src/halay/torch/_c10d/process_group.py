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
from halay.torch._c10d import requests, sparse
from halay.torch._c10d.arguments import Tensors, only, only_list, read_options
from halay.torch._c10d.caller import Caller
from halay.torch._c10d.work import Several, Work
from halay.torch._compat import is_served_over_tcp

# The last default group's TCPStore. If rank 0 closed its server with the group, a quicker rank that makes the next
# default group could connect to it just before, and fail.
_last_store: list[object] = []


class ProcessGroup(dist.ProcessGroup):
    # torch asks these of what `_get_backend` returns.
    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        is_default = not options.global_ranks_in_group
        ranks = tuple(options.global_ranks_in_group or range(options.group_size))
        self._member: int = options.group_rank
        self._name: str = options.group_id
        self._description, self._store = "undefined", options.store
        name, seconds = None if is_default else self._name, _seconds(options.timeout)
        self._group = Group(Invitation(self._store, ranks, options.group_rank, name, seconds))
        self._caller = Caller(self._group)
        self._call = self._caller.collective
        if is_default:
            _last_store[:] = [self._store] if is_served_over_tcp(self._store) else []

    def allreduce(self, tensors: Tensors | Tensor, *given: Any, **named: Any) -> Work:
        tensor, options = only(tensors), read_options(given, named)
        if tensor.is_sparse:
            return self._call("all_reduce", options, [tensor], sparse.all_reduce, tensor, options)
        return self._call("all_reduce", options, [tensor], requests.all_reduce, [tensor], options)

    def allreduce_coalesced(self, tensors: Tensors, *given: Any, **named: Any) -> Work:
        options = read_options(given, named)
        return self._call("all_reduce_coalesced", options, tensors, requests.all_reduce, tensors, options)

    def reduce(self, tensors: Tensors | Tensor, *given: Any, **named: Any) -> Work:
        tensor, options = only(tensors), read_options(given, named)
        return self._call("reduce", options, [tensor], requests.all_reduce, [tensor], options, options.rootRank)

    def broadcast(self, tensors: Tensors | Tensor, *given: Any, **named: Any) -> Work:
        tensor, options = only(tensors), read_options(given, named)
        return self._call("broadcast", options, [tensor], requests.broadcast, tensor, options.rootRank)

    def allgather(self, output_tensors: Any, input_tensors: Tensors | Tensor, *given: Any, **named: Any) -> Work:
        outputs, options = only_list(output_tensors), read_options(given, named)
        return self._call("all_gather", options, outputs, requests.all_gather, outputs, only(input_tensors))

    def allgather_coalesced(self, lists: Sequence[Tensors], inputs: Tensors, *given: Any, **named: Any) -> Work:
        results, options = [output for outputs in lists for output in outputs], read_options(given, named)
        return self._call("all_gather_coalesced", options, results, requests.all_gather_coalesced, lists, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], *given, **named)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, *given: Any, **named: Any) -> Work:
        options = read_options(given, named)
        return self._call("all_gather_single", options, outputs, requests.all_gather_single, outputs, inputs)

    def reduce_scatter(self, output_tensors: Tensors | Tensor, input_tensors: Any, *given: Any, **named: Any) -> Work:
        output, inputs, options = only(output_tensors), only_list(input_tensors), read_options(given, named)
        return self._call("reduce_scatter", options, [output], requests.reduce_scatter, output, inputs, options)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, *given: Any, **named: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], *given, **named)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, *given: Any, **named: Any) -> Work:
        options, prepare = read_options(given, named), requests.reduce_scatter_single
        return self._call("reduce_scatter_single", options, outputs, prepare, outputs, inputs, options)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *given: Any,
        **named: Any,
    ) -> Work:
        arguments, options = (output, input, output_split_sizes, input_split_sizes), read_options(given, named)
        return self._call("all_to_all_single", options, [output], requests.all_to_all_single, *arguments)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, *given: Any, **named: Any) -> Work:
        options = read_options(given, named)
        return self._call("all_to_all", options, output_tensors, requests.all_to_all, output_tensors, input_tensors)

    def gather(self, output_tensors: Any, input_tensors: Tensors | Tensor, *given: Any, **named: Any) -> Work:
        tensor, options = only(input_tensors), read_options(given, named)
        outputs = only_list(output_tensors) if options.rootRank == self._member else []
        return self._call("gather", options, outputs, requests.gather, outputs, tensor, options.rootRank)

    def scatter(self, output_tensors: Tensors | Tensor, input_tensors: Any, *given: Any, **named: Any) -> Work:
        output, options = only(output_tensors), read_options(given, named)
        inputs = only_list(input_tensors) if options.rootRank == self._member else []
        return self._call("scatter", options, [output], requests.scatter, output, inputs, options.rootRank)

    def barrier(self, *given: Any, **named: Any) -> Work:
        return self._call("barrier", read_options(given, named), [], requests.barrier)

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._caller.send(only(tensors), dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._caller.receive(only(tensors), srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._caller.receive(only(tensors), None, tag)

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
            self._caller.close()

    def abort(self) -> None:
        self._store = None
        self._caller.close()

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


def _seconds(timeout: timedelta) -> float:
    return timeout.total_seconds() if timeout > timedelta(0) else float("inf")
