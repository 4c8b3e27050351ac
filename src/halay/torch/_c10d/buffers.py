"""Gives the engine addresses for the tensors of one call, which are copies only where they must be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from halay._api.operands import check_distinct_elements
from halay._request import Address, Joined, Memory, OnDevice
from halay.torch._tensors import adapter


class Buffers:
    __slots__ = ("_copies", "_tensors", "device")

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        # Outputs that the engine does not write itself, each with a stand-in, or with what makes its result.
        self._copies: list[tuple[Tensor, Tensor | Callable[[], Tensor]]] = []
        self.device: torch.device | None = None  # If a device's back end carries the call.

    def read(self, tensor: Tensor) -> Address:
        return self._address(tensor, is_written=False)

    def write(self, tensor: Tensor) -> Address:
        """The old values are there too, so it also serves a call in place."""
        return self._address(tensor, is_written=True)

    def write_later(self, tensor: Tensor, make_result: Callable[[], Tensor]) -> None:
        self._copies.append((tensor, make_result))

    def in_host_memory(self, tensor: Tensor, is_written: bool) -> Memory:
        address = self._address(tensor, is_written, must_be_on_host=True)
        assert not isinstance(address, OnDevice)
        return address

    def join(self, tensors: Sequence[Tensor], like: Tensor, is_written: bool) -> Any:
        """One address for the elements of all, end to end."""
        for tensor in tensors:
            check_alike(tensor, like)
        tensors = [_plain(tensor) for tensor in tensors]
        addresses = [adapter.address(tensor) for tensor in tensors]
        if not adapter.is_on_device(like) and all(type(address) is int for address in addresses):
            self._tensors += tensors
            joined: Joined = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors if tensor.nbytes]
            return joined
        device = like.device if adapter.is_on_device(like) else "cpu"
        sizes = [tensor.numel() for tensor in tensors]
        flat = torch.empty(sum(sizes), dtype=like.dtype, device=device)
        for tensor, address, part in zip(tensors, addresses, flat.split(sizes) if sizes else (), strict=True):
            if is_written:
                _check_writable(address)
                self._copies.append((tensor, part.view(tensor.shape)))
            else:
                part.view(tensor.shape).copy_(tensor.detach())
        return self.read(flat)

    def hold(self) -> object:
        """Keeps the memory alive, whatever the script does to its tensors."""
        return [tensor.untyped_storage() for tensor in self._tensors]

    def copy_back(self) -> None:
        for tensor, stand_in in self._copies:
            adapter.assign(tensor, stand_in() if callable(stand_in) else stand_in)

    def _address(self, tensor: Tensor, is_written: bool, must_be_on_host: bool = False) -> Address:
        tensor = _plain(tensor)
        address = adapter.address(tensor)
        if type(address) is not int:
            if is_written:
                _check_writable(address)
            if must_be_on_host and isinstance(address, OnDevice):
                stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
                tensor, address = self._replace(tensor, stand_in, is_written), stand_in.data_ptr()
            elif address is None:
                tensor = self._replace(tensor, adapter.stage(tensor), is_written)
                return self._address(tensor, False, must_be_on_host)
            elif isinstance(address, OnDevice):
                self.device = tensor.device
        self._tensors.append(tensor)
        return address

    def _replace(self, tensor: Tensor, stand_in: Tensor, is_written: bool) -> Tensor:
        if is_written:
            self._copies.append((tensor, stand_in))
        return stand_in


def check_alike(tensor: Tensor, like: Tensor) -> None:
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise ValueError(
            f"The tensors of a call need one dtype and device, but one has {like.dtype} on {like.device} and another "
            f"{tensor.dtype} on {tensor.device}. Convert one with to()."
        )


def _plain(tensor: Tensor) -> Tensor:
    """The result of a functional collective is a wrapper without memory."""
    if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait"):
        result: Tensor = tensor.trigger_wait()
        return result
    return tensor


def _check_writable(address: Address | None) -> None:
    try:
        check_distinct_elements(address)
    except ValueError:
        raise ValueError(
            "Some elements of this tensor share memory, as after expand(), so it has no room for a result. "
            "Pass tensor.clone()."
        ) from None
