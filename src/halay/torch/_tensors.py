"""Tensors as the shared code sees them."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from halay._api.devices import BACKENDS, say_staged
from halay._native import prefer_huge_pages
from halay._request import Address, Memory, OnDevice
from halay.torch._compat import is_symbolic_zero, is_tracing

# Then CPU tensors take the path of a GPU's, which is how that is tested.
_CPU_IS_DEVICE = "cpu" in BACKENDS
# A new tensor of this size often gets new pages, and faulting in small ones takes longer than the collective.
_HUGE_BYTES = 4 << 20
# A trace would leave the call out. This takes a tensor, and spares the time of a lambda.
_is_traced: Callable[[Tensor], object] = functools.partial(next, iter(is_tracing, None))


class TensorAdapter:
    def address(self, tensor: Tensor, writable: bool = False) -> Address | None:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"Expected a torch.Tensor, got {type(tensor).__name__}. Wrap a number in torch.tensor(); "
                "for other objects use broadcast_object or allgather_object."
            )
        if tensor.layout is not torch.strided:
            raise TypeError(
                f"Expected a dense tensor, got one with layout {tensor.layout}. "
                "Use sparse_allreduce_async, or to_dense()."
            )
        # A lazily conjugated or negated view holds other values than its memory does.
        if tensor.is_conj() or tensor.is_neg():
            return None
        is_on_device = _CPU_IS_DEVICE or not tensor.is_cpu
        if is_on_device and tensor.device.type not in BACKENDS:
            return None
        pointer = tensor.data_ptr()
        if not pointer and tensor.numel():
            if is_symbolic_zero(tensor):
                return None
            raise TypeError(f"This {type(tensor).__name__} has no memory of its own. Pass a plain tensor.")
        memory = pointer if tensor.is_contiguous() else _strided(tensor, pointer)
        # Not detach(): as in host memory, a result must not count as a change to a tensor that autograd has saved.
        return OnDevice(tensor.data, memory) if is_on_device else memory

    def is_on_device(self, tensor: Tensor) -> bool:
        """Whether the tensor's address is an `OnDevice`."""
        return _CPU_IS_DEVICE if tensor.is_cpu else tensor.device.type in BACKENDS

    def devices(self, tensors: Sequence[Tensor]) -> tuple[str, ...]:
        """As `Signature.devices`."""
        types = tuple([tensor.device.type if self.is_on_device(tensor) else "" for tensor in tensors])
        return types if any(types) else ()

    def stage(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            raise TypeError("A tensor on the meta device has no values to send. Create it on a real device.")
        device = tensor.device if self.is_on_device(tensor) else torch.device("cpu")
        if device != tensor.device:
            say_staged(tensor.device.type, "HALAY_DEVICE_BACKENDS names no back end for them.")
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor.detach())

    def unstage(self, result: Tensor, like: Tensor) -> Tensor:
        return result.to(like.device)

    def assign(self, tensor: Tensor, result: Tensor) -> None:
        # A handle that was made in inference mode may be synchronized outside it.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(result)

    def empty(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        tensor = like.new_empty(shape)
        if tensor.nbytes >= _HUGE_BYTES and type(tensor) is Tensor and tensor.is_cpu:
            prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def readers(self) -> Mapping[type, object]:
        if _CPU_IS_DEVICE:
            return {}
        return dict.fromkeys((Tensor, torch.nn.Parameter), getattr(Tensor, "__dlpack_c_exchange_api__", _read))

    def doubts(self, like: Tensor, in_place: bool) -> tuple[Callable[[Tensor], object], ...]:
        conjugated = (Tensor.is_conj,) if like.is_complex() else ()
        recorded = () if in_place else (operator.attrgetter("requires_grad"),)
        return Tensor.is_neg, _is_traced, *conjugated, *recorded

    def allocator(self, like: Tensor, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
        if math.prod(shape) * like.element_size() >= _HUGE_BYTES:
            return functools.partial(self.empty, shape=shape)
        # torch reads separate numbers a third sooner than a tuple.
        return operator.methodcaller("new_empty", *shape or [shape])

    def hold(self, tensor: Tensor) -> object:
        return tensor.untyped_storage()

    def describe(self, dtype: Hashable) -> tuple[str, int]:
        if is_tracing():
            raise RuntimeError("torch.jit.trace cannot record a collective. Call it outside the traced function.")
        name = str(dtype).removeprefix("torch.")
        if name.startswith(("qint", "quint")):
            raise TypeError("A quantized tensor would travel without its scale. Pass tensor.dequantize().")
        return name, cast(torch.dtype, dtype).itemsize

    def counts(self, values: Sequence[int], like: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=like.device if isinstance(like, Tensor) else "cpu")


adapter = TensorAdapter()


def _read(tensor: Tensor) -> tuple[int, ...]:
    """For a torch without DLPack's exchange API."""
    return (tensor.data_ptr(), *tensor.shape) if tensor.is_cpu and tensor.is_contiguous() else ()


def _strided(tensor: Tensor, pointer: int) -> Memory:
    itemsize = tensor.element_size()
    return pointer, itemsize, tuple(tensor.shape), tuple([step * itemsize for step in tensor.stride()])
