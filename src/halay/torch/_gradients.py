"""Reduces the gradients of a list of parameters: all that have not left in buckets, in one call."""

import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halay._api import calls
from halay._api.compression import NoneCompressor
from halay._api.gradient_options import Reduction
from halay._api.operands import Operands
from halay._api.signatures import Form, for_reduction
from halay._plan.fusion import travelling_tensors
from halay._request import Address, Addresses, Kind, Payloads, Request
from halay.torch._compat import copy_all
from halay.torch._overlap import Overlap
from halay.torch._plain import find_plain
from halay.torch._sparse import empty_sparse, sparse_allreduce
from halay.torch._tensors import adapter

# A rank posts a mark for each parameter. The low bit says that its gradient travels as a dense tensor. The
# other bits are the number of sparse dimensions plus one, if it is sparse.
_ABSENT = 0
_DENSE = 1
# Dense, but it has left in a bucket. It travels again only if another rank's mark asks for that.
_SENT = 254

_GRAD = operator.attrgetter("grad")


@torch.no_grad()
def reduce_gradients(
    parameters: Sequence[Tensor],
    names: tuple[str, ...],
    reduction: Reduction,
    label: str,
    note: str,
    yields: bool,
    overlap: Overlap | None = None,
) -> int | None:
    """Returns how many ranks took part, or None if the request was withdrawn.

    A gradient that only some ranks have counts as zero on the others. One that no rank has stays None.
    """
    exchange = None
    with calls.Preparing(Kind.ALLREDUCE, label, reduction.process_set) as engine:
        grads: list[Any] = list(map(_GRAD, parameters))
        sent = () if overlap is None else overlap.send_rest(names, parameters, reduction)
        if reduction.compression is NoneCompressor and not sent and (plain := find_plain(grads)):
            pointers, forms = plain
        else:
            exchange = _Exchange(parameters, names, sent, reduction)
            forms = exchange.forms()
        devices = () if exchange is None else adapter.devices(parameters)
        signature = for_reduction(adapter, False, reduction.op, *reduction.scales, forms, names, note, devices=devices)
    if exchange is None:
        request = Request(signature, label, pointers, pointers, bytes([_DENSE]) * len(grads), owner=grads)
    else:
        request = Request(signature, label, exchange.sources, payload=exchange.marks, prepare=exchange.prepare)
    payloads = engine.run(request, yields)
    if payloads is None:
        return None
    marks = [payload for payload in payloads if payload is not None]
    results = {}
    if overlap is not None:
        if len(marks) == len(payloads):
            overlap.review(engine, names, parameters, forms, reduction)
        results = overlap.receive(engine, payloads)
    if exchange is not None:
        delivered, stranded = _sort_out(marks, names, results)
        exchange.store(delivered)
        if stranded:
            again = [parameters[index] for index in stranded], tuple(names[index] for index in stranded)
            reduce_gradients(*again, reduction, f"{label}, second call", "", False)
        distinct = {mark.replace(bytes([_SENT]), bytes([_DENSE])) for mark in set(marks)}
        if max(map(max, distinct)) > _DENSE:
            _finish_sparse(parameters, distinct, len(marks), reduction, label)
    return len(marks)


def _sort_out(
    marks: list[bytes], names: Sequence[str], results: Mapping[str, Tensor]
) -> tuple[dict[int, Tensor], list[int]]:
    """Of the gradients that left in buckets and did not travel again: those whose results hold, and the rest.

    A result holds only if every rank vouches for what it put into the bucket.
    """
    distinct = set(marks)
    delivered, stranded = {}, []
    if any(_SENT in mark for mark in distinct):
        for index, column in enumerate(zip(*distinct, strict=True)):
            if column.count(_SENT) == len(column) and names[index] in results:
                delivered[index] = results[names[index]]
            elif _SENT in column and not any(mark & _DENSE for mark in column):
                stranded.append(index)
    return delivered, stranded


class _Exchange:
    """The dense form of each gradient that travels, and what is sent for it."""

    def __init__(
        self, parameters: Sequence[Tensor], names: Sequence[str], sent: Collection[str], reduction: Reduction
    ) -> None:
        self._parameters = parameters
        self._reduction = reduction
        self._compression = reduction.compression
        self._grads = [parameter.grad for parameter in parameters]
        self.marks = bytes(
            [
                _ABSENT
                if grad is None
                else _SENT
                if name in sent
                else (grad.sparse_dim() + 1) << 1 | reduction.sparse_as_dense
                if grad.is_sparse
                else _DENSE
                for name, grad in zip(names, self._grads, strict=True)
            ]
        )
        self._dense = {i: self._densify(i) for i, mark in enumerate(self.marks) if mark & _DENSE or mark == _SENT}
        self._separate()
        self._batches: list[tuple[list[int], Operands[Tensor], list[Any]]] = []
        self._load([index for index, mark in enumerate(self.marks) if mark & _DENSE])
        self.sources = self._batches[0][1].sources

    def forms(self) -> tuple[Form, ...]:
        indices, operands, _ = self._batches[0]
        if len(indices) == len(self._parameters):
            return operands.forms
        loaded = dict(zip(indices, operands.forms, strict=True))
        return tuple(
            loaded.get(index) or _form_sent(self._reduction, _grad_dtype(parameter), parameter.shape)
            for index, parameter in enumerate(self._parameters)
        )

    def prepare(self, payloads: Payloads) -> tuple[Addresses, Addresses]:
        if len(self.sources) == len(self._parameters):
            return self.sources, self.sources
        travelling = travelling_tensors(payloads)
        wanted = range(len(self.marks)) if travelling is None else travelling
        with torch.no_grad():  # This may be the progress thread.
            self._load([index for index in wanted if not self.marks[index] & _DENSE])
        addresses: list[Address | None] = [None] * len(self.marks)
        for indices, operands, _ in self._batches:
            for index, source in zip(indices, operands.sources, strict=True):
                addresses[index] = source
        return addresses, addresses

    def store(self, delivered: Mapping[int, Tensor]) -> None:
        """`delivered` has the results that came in buckets."""
        results = dict(delivered)
        for indices, operands, contexts in self._batches:
            reduced = operands.results_in_place()
            if contexts:
                results.update(zip(indices, map(self._compression.decompress, reduced, contexts), strict=True))
        copy_all([self._dense[index] for index in results], list(results.values()))
        for index, grad in self._dense.items():
            if grad is not self._grads[index]:
                self._parameters[index].grad = grad

    def _load(self, indices: list[int]) -> None:
        self._dense |= {index: self._densify(index) for index in indices if index not in self._dense}
        sent, contexts = [self._dense[index] for index in indices], []
        if self._compression is not NoneCompressor:
            pairs = [self._compression.compress(grad) for grad in sent]
            sent, contexts = [tensor for tensor, _ in pairs], [context for _, context in pairs]
        self._batches.append((indices, Operands(adapter, sent), contexts))

    def _separate(self) -> None:
        """Autograd may give parameters views of one tensor, or expanded ones. Each result needs its own memory."""
        last, dense = 0, self._dense
        for first, index in sorted(zip(map(Tensor.data_ptr, dense.values()), dense, strict=True)):
            grad, parameter = dense[index], self._parameters[index]
            if first > last and (grad.is_contiguous() or grad.stride() == parameter.stride()):
                last = first + grad.nbytes - 1
            else:
                dense[index] = torch.empty_like(parameter, dtype=grad.dtype).copy_(grad)

    def _densify(self, index: int) -> Tensor:
        parameter, grad = self._parameters[index], self._grads[index]
        if grad is None:
            return torch.zeros_like(parameter, dtype=_grad_dtype(parameter))
        return grad.to_dense() if grad.is_sparse else grad


def _grad_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


@functools.lru_cache(1024)
def _form_sent(reduction: Reduction, dtype: torch.dtype, shape: torch.Size) -> Form:
    if reduction.compression is NoneCompressor:
        return dtype, shape
    sent, _ = reduction.compression.compress(torch.zeros(shape, dtype=dtype, device="cpu"))
    return sent.dtype, sent.shape


def _finish_sparse(
    parameters: Sequence[Tensor], marks: set[bytes], contributors: int, reduction: Reduction, label: str
) -> None:
    """A gradient ends up sparse if it was so on every rank that had it."""
    waiting, tensors = [], []
    for parameter, column in zip(parameters, zip(*marks, strict=True), strict=True):
        if _DENSE in column or not any(column):
            continue
        sparse_dim, grad = (max(column) >> 1) - 1, parameter.grad
        if grad is not None and not grad.is_sparse:
            parameter.grad = grad.to_sparse(sparse_dim)
        else:
            waiting.append(parameter)
            tensors.append(empty_sparse(parameter, sparse_dim) if grad is None else grad)
    if not waiting:
        return
    name, op, process_set = f"sparse {label}", reduction.op, reduction.process_set
    if contributors == len(process_set.ranks):
        results = sparse_allreduce(tensors, name, op, process_set).run()
    else:  # A rank that has joined takes part in dense allreduces only.
        dense = calls.allreduce(adapter, map(Tensor.to_dense, tensors), True, name, op, 1.0, 1.0, process_set).run()
        results = [result.to_sparse(tensor.sparse_dim()) for result, tensor in zip(dense, tensors, strict=True)]
    for parameter, result in zip(waiting, results, strict=True):
        parameter.grad = result
