"""Moves the gradients and the weights of one dtype and device, each in one collective.

The elements travel in the order of their owners. In host memory the core reads and writes them where they lie.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halay._api import signatures
from halay._api.compression import NoneCompressor
from halay._api.gradient_options import Reduction
from halay._engine.engine import Engine
from halay._request import Joined, Kind, Request, device_types, pack_counts
from halay.torch._c10d.buffers import Buffers
from halay.torch._compat import copy_all, mark_changed
from halay.torch._plain import find_plain
from halay.torch._sharded.share import Share
from halay.torch._tensors import adapter

_GRAD = operator.attrgetter("grad")
_DTYPE = operator.itemgetter(0)


class Lane:
    def __init__(self, parameters: Sequence[Tensor], share: Share) -> None:
        """All that is the same in every step is worked out here."""
        share.cut(parameters)
        self._parameters = parameters
        cuts = [share.cuts[parameter] for parameter in parameters]
        self._forms = [cut.form for cut in cuts]
        self._dtype, self._device, _, _ = self._forms[0]
        self._is_contiguous = not any(form.order for form in self._forms)
        self._is_on_host = self._device.type == "cpu" and not adapter.is_on_device(parameters[0])
        spans = sorted((span.member, index, *span[1:]) for index, cut in enumerate(cuts) for span in cut.spans)
        self._spans = [span[1:] for span in spans]
        self._own = [span[1:] for span in spans if span[0] == share.me]
        self._counts = [0] * share.members
        for member, _, start, stop in spans:
            self._counts[member] += stop - start
        itemsize = self._dtype.itemsize
        self._byte_spans = [(index, start * itemsize, (stop - start) * itemsize) for index, start, stop in self._spans]

        self.pieces = {id(p): cut.piece for p, cut in zip(parameters, cuts, strict=True) if cut.piece is not None}
        self._reduced = torch.empty(self._counts[share.me], dtype=self._dtype, device=self._device)
        self._gradients = list(self._reduced.split([len(piece) for piece in self.pieces.values()] or 1))
        for piece, gradient in zip(self.pieces.values(), self._gradients, strict=False):
            piece.grad = gradient
        self._own_weights: Joined = [(piece.data_ptr(), piece.nbytes) for piece in self.pieces.values()]
        self._all_weights = self._join(list(map(Tensor.data_ptr, parameters)))
        self._payload = pack_counts([len(self._reduced)])

    def release(self) -> None:
        for piece in self.pieces.values():
            piece.grad = None

    def scatter_gradients(self, engine: Engine, reduction: Reduction, label: str) -> None:
        """Reduce each piece's gradient to its owner. The parameters keep their local ones."""
        grads: list[Any] = list(map(_GRAD, self._parameters))
        buffers, compression = Buffers(), reduction.compression
        reduced, context = self._reduced, None
        source: Any
        if self._is_on_host and compression is NoneCompressor:
            plain = find_plain(grads) if self._is_contiguous else None
            if plain is not None and set(map(_DTYPE, plain.forms)) == {self._dtype}:
                pointers = plain.pointers
            else:
                grads = [self._flat_gradient(index) for index in range(len(grads))]
                pointers = list(map(Tensor.data_ptr, grads))
            source = self._join(pointers)
        else:
            grads = [self._flat_gradient(index) for index in range(len(grads))]
            sent, context = compression.compress(torch.cat([grads[i][start:stop] for i, start, stop in self._spans]))
            source = buffers.read(sent)
            if sent.dtype != reduced.dtype:
                reduced = sent.new_empty(len(reduced))
        targets = [buffers.write(reduced)]
        forms = ((reduced.dtype, (sum(self._counts),)),)
        signature = signatures.for_reduction(
            adapter, True, reduction.op, *reduction.scales, forms, devices=device_types(targets)
        )
        engine.run(Request(signature, label, [source], targets, owner=(grads, buffers), splits=self._counts))
        buffers.copy_back()
        if reduced is not self._reduced:
            self._reduced.copy_(compression.decompress(reduced, context))

    def take_gradients(self) -> None:
        """For gradients that are whole already."""
        own = [self._flat_gradient(index)[start:stop] for index, start, stop in self._own]
        copy_all(self._gradients[: len(own)], own)

    def gather_weights(self, engine: Engine, label: str) -> None:
        buffers = Buffers()
        source: Any = self._own_weights
        target: Any = self._all_weights
        if not self._is_on_host:
            gathered = self._reduced.new_empty(sum(self._counts))
            source = buffers.read(torch.cat([*self.pieces.values(), gathered[:0]]))
            target = buffers.write(gathered)
        signature = signatures.for_rows(adapter, Kind.ALLGATHER, ((self._dtype, (0,)),), "", device_types([target]))
        engine.run(Request(signature, label, [source], [target], self._payload, owner=(self, buffers)))
        if not self._is_on_host:
            buffers.copy_back()
            flats = [form.flatten(p.detach()) for form, p in zip(self._forms, self._parameters, strict=True)]
            parts = [flats[index][start:stop] for index, start, stop in self._spans]
            copy_all(parts, list(gathered.split(list(map(len, parts)))))
        # So that autograd refuses a graph with the old weights on every member, and not only on their owners.
        mark_changed(self._parameters)

    def _join(self, pointers: list[int]) -> Joined:
        return [(pointers[index] + offset, size) for index, offset, size in self._byte_spans]

    def _flat_gradient(self, index: int) -> Tensor:
        """Contiguous, and with memory that holds its values."""
        grad, form = self._parameters[index].grad, self._forms[index]
        if grad is None:
            return self._reduced.new_zeros(form.shape.numel())
        flat = form.flatten(grad).to(self._dtype).contiguous()
        return adapter.stage(flat) if self._is_on_host and adapter.address(flat) is None else flat
