"""Reduces the gradients of a list of parameters, all in one call."""

import functools
import operator
from collections.abc import Sequence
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
from halay.torch._sparse import empty_sparse, sparse_allreduce
from halay.torch._tensors import adapter, plain_pointers

# A rank posts a mark for each parameter. The low bit says that its gradient travels as a dense tensor. The
# other bits are the number of sparse dimensions plus one, if it is sparse.
_ABSENT = 0
_DENSE = 1

_GRAD = operator.attrgetter("grad")
_FORM = operator.attrgetter("dtype", "shape")


@torch.no_grad()
def reduce_gradients(
    parameters: Sequence[Tensor], names: tuple[str, ...], reduction: Reduction, label: str, note: str, yields: bool
) -> int | None:
    """Returns how many ranks took part, or None if the request was withdrawn.

    A gradient that only some ranks have counts as zero on the others. One that no rank has stays None.
    """
    exchange = None
    with calls.Preparing(Kind.ALLREDUCE, label, reduction.process_set) as engine:
        grads: list[Any] = list(map(_GRAD, parameters))
        pointers = plain_pointers(grads) if reduction.compression is NoneCompressor else None
        if pointers is None:
            exchange = _Exchange(parameters, reduction)
        forms = tuple(map(_FORM, grads)) if exchange is None else exchange.forms()
        signature = for_reduction(adapter, False, reduction.op, *reduction.scales, forms, names, note)
    if exchange is None:
        request = Request(signature, label, pointers or (), pointers or (), bytes([_DENSE]) * len(grads), owner=grads)
    else:
        request = Request(signature, label, payload=exchange.marks, prepare=exchange.prepare)
    payloads = engine.run(request, yields)
    if payloads is None:
        return None
    marks = [payload for payload in payloads if payload is not None]
    if exchange is not None:
        exchange.store()
        if max(map(max, marks)) > _DENSE:
            _finish_sparse(parameters, marks, reduction, label)
    return len(marks)


class _Exchange:
    """The dense form of each gradient that travels, and what is sent for it."""

    def __init__(self, parameters: Sequence[Tensor], reduction: Reduction) -> None:
        self._parameters = parameters
        self._reduction = reduction
        self._compression = reduction.compression
        self._grads = [parameter.grad for parameter in parameters]
        self.marks = bytes(
            [
                _ABSENT
                if grad is None
                else (grad.sparse_dim() + 1) << 1 | reduction.sparse_as_dense
                if grad.is_sparse
                else _DENSE
                for grad in self._grads
            ]
        )
        self._batches: list[tuple[list[int], list[Tensor], Operands[Tensor], list[Any]]] = []
        self._load([index for index, mark in enumerate(self.marks) if mark & _DENSE])

    def forms(self) -> tuple[Form, ...]:
        indices, _, operands, _ = self._batches[0]
        if len(indices) == len(self._parameters):
            return operands.forms
        loaded = dict(zip(indices, operands.forms, strict=True))
        return tuple(
            loaded.get(index) or _form_sent(self._reduction, _grad_dtype(parameter), parameter.shape)
            for index, parameter in enumerate(self._parameters)
        )

    def prepare(self, payloads: Payloads) -> tuple[Addresses, Addresses]:
        indices, _, operands, _ = self._batches[0]
        if len(indices) == len(self._parameters):
            return operands.sources, operands.sources
        travelling = travelling_tensors(payloads)
        wanted = range(len(self.marks)) if travelling is None else travelling
        with torch.no_grad():  # This may be the progress thread.
            self._load([index for index in wanted if not self.marks[index] & _DENSE])
        addresses: list[Address | None] = [None] * len(self.marks)
        for indices, _, operands, _ in self._batches:
            for index, source in zip(indices, operands.sources, strict=True):
                addresses[index] = source
        return addresses, addresses

    def store(self) -> None:
        for indices, dense, operands, contexts in self._batches:
            results = operands.results_in_place()
            if contexts:
                for grad, result, context in zip(dense, results, contexts, strict=True):
                    grad.copy_(self._compression.decompress(result, context))
            for index, grad in zip(indices, dense, strict=True):
                if grad is not self._grads[index]:
                    self._parameters[index].grad = grad

    def _load(self, indices: list[int]) -> None:
        dense: list[Any] = [self._grads[i] if self.marks[i] == _DENSE else self._densify(i) for i in indices]
        self._separate(indices, dense)
        sent, contexts = dense, []
        if self._compression is not NoneCompressor:
            pairs = [self._compression.compress(grad) for grad in dense]
            sent, contexts = [tensor for tensor, _ in pairs], [context for _, context in pairs]
        self._batches.append((indices, dense, Operands(adapter, sent), contexts))

    def _separate(self, indices: list[int], dense: list[Tensor]) -> None:
        """Autograd may give parameters views of one tensor, or expanded ones. Each result needs its own memory."""
        last = 0
        for first, position in sorted(zip(map(Tensor.data_ptr, dense), range(len(dense)), strict=True)):
            grad = dense[position]
            if first > last and (grad.is_contiguous() or grad.stride() == self._parameters[indices[position]].stride()):
                last = first + grad.nbytes - 1
            else:
                dense[position] = torch.empty_like(self._parameters[indices[position]], dtype=grad.dtype).copy_(grad)

    def _densify(self, index: int) -> Tensor:
        parameter, grad = self._parameters[index], self._grads[index]
        return torch.zeros_like(parameter, dtype=_grad_dtype(parameter)) if grad is None else grad.to_dense()


def _grad_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


@functools.lru_cache(1024)
def _form_sent(reduction: Reduction, dtype: torch.dtype, shape: torch.Size) -> Form:
    if reduction.compression is NoneCompressor:
        return dtype, shape
    sent, _ = reduction.compression.compress(torch.zeros(shape, dtype=dtype, device="cpu"))
    return sent.dtype, sent.shape


def _finish_sparse(parameters: Sequence[Tensor], marks: list[bytes], reduction: Reduction, label: str) -> None:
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
    if len(marks) == len(process_set.ranks):
        results = sparse_allreduce(tensors, name, op, process_set).run()
    else:  # A rank that has joined takes part in dense allreduces only.
        dense = calls.allreduce(adapter, map(Tensor.to_dense, tensors), True, name, op, 1.0, 1.0, process_set).run()
        results = [result.to_sparse(tensor.sparse_dim()) for result, tensor in zip(dense, tensors, strict=True)]
    for parameter, result in zip(waiting, results, strict=True):
        parameter.grad = result
