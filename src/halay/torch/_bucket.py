"""A bucket of gradients, and one journey of it.

What travels is a copy. So the gradients stay local until the end of backward() has shown that the result is wanted.
"""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halay._api import calls
from halay._api.compression import NoneCompressor
from halay._api.gradient_options import Reduction
from halay._api.signatures import travelling_alone
from halay._engine.engine import Engine
from halay._request import Payloads
from halay.torch._compat import current_backward, version_of
from halay.torch._tensors import adapter


@dataclass(frozen=True)
class Bucket:
    label: str
    dtype: torch.dtype
    device: torch.device
    # By parameter name. These shapes and the dtype are those after compression.
    shapes: Mapping[str, tuple[int, ...]]

    @property
    def size(self) -> int:
        return self.dtype.itemsize * sum(map(math.prod, self.shapes.values()))


class _Origin(NamedTuple):
    grad: "weakref.ref[Tensor]"
    state: tuple[int, int]
    context: Any


class Shipment:
    """Leaves as it is made. Zeros stand in for a gradient that is missing or no longer fits, as peers wait for it."""

    @torch.no_grad()
    def __init__(self, bucket: Bucket, parameters: Mapping[str, Tensor], reduction: Reduction) -> None:
        self.backward = current_backward()
        self._bucket = bucket
        self._compression = reduction.compression
        self._origins: dict[str, _Origin] = {}
        parts = [self._pack(name, parameters.get(name)) for name in bucket.shapes]
        # With `out`, because the CPU's autocast refuses to join 16-bit tensors of a type other than its own.
        flat = torch.cat(parts, out=parts[0].new_empty(0))
        call = calls.allreduce(
            adapter, [flat], True, bucket.label, reduction.op, *reduction.scales, reduction.process_set
        )
        call.request.signature = travelling_alone(call.request.signature)
        call.request.owner = call.hold()
        self._finish = call.finish
        if (recorder := call.engine.recorder) is not None:
            recorder.name_parts(bucket.label, bucket.shapes)
        self._operation = call.engine.submit(call.request, is_watched=False)

    def unchanged(self, parameters: Mapping[str, Tensor]) -> list[str]:
        """The parameters whose gradients are still those that left."""
        return [
            name
            for name, (sent, state, _) in self._origins.items()
            if name in parameters
            and (grad := parameters[name].grad) is not None
            and grad is sent()
            and _state_of(grad) == state
        ]

    def receive(self, engine: Engine, closing: Payloads) -> dict[str, Tensor]:
        """The reduced gradients. None of them, if a rank added to this bucket and joined before the closing call."""
        payloads = engine.wait(self._operation) or ()
        (flat,) = self._finish()
        if payloads.count(None) != closing.count(None):
            return {}
        shapes, decompress = self._bucket.shapes, self._compression.decompress
        parts = flat.split([math.prod(shape) for shape in shapes.values()])
        return {
            name: decompress(part if len(shape) == 1 else part.view(shape), self._origins[name].context)
            for (name, shape), part in zip(shapes.items(), parts, strict=True)
            if name in self._origins
        }

    def _pack(self, name: str, parameter: Tensor | None) -> Tensor:
        bucket, shape = self._bucket, self._bucket.shapes[name]
        grad = None if parameter is None else parameter.grad
        if grad is not None and grad.layout is torch.strided and not grad.is_inference():
            sent, context = (grad, None) if self._compression is NoneCompressor else self._compression.compress(grad)
            if (sent.dtype, sent.device, sent.shape) == (bucket.dtype, bucket.device, shape):
                self._origins[name] = _Origin(weakref.ref(grad), _state_of(grad), context)
                return sent.flatten()
        return torch.zeros(math.prod(shape), dtype=bucket.dtype, device=bucket.device)


def _state_of(grad: Tensor) -> tuple[int, int]:
    """Assigning to `.data` keeps a tensor and its version, but not its address."""
    return version_of(grad), grad.data_ptr()
