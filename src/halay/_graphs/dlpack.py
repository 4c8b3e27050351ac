"""Runs an op on tensors that another framework has lent to torch through DLPack. Loading this module loads torch."""

import contextlib
import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from halay._api.devices import BACKENDS
from halay._graphs.frames import Frame, check_compiled_shape
from halay._request import Address, OnDevice, device_types
from halay._transport.devices.streams import interface_of, running_on


class Loan:
    """Some of an op's inputs, by position, and their results. The lender keeps the memory alive while it is in use."""

    def __init__(self, inputs: Mapping[int, Any], results: Mapping[int, Any] | None = None) -> None:
        """Takes capsules, or objects with `__dlpack__`. Without `results`, torch allocates them."""
        self.inputs: dict[int, Tensor] = {position: from_dlpack(lent) for position, lent in inputs.items()}
        self.results: dict[int, Tensor] = {position: from_dlpack(lent) for position, lent in (results or {}).items()}

    def wait(self) -> None:
        """Make the host wait for the results, for a lender whose stream is out of reach."""
        for device in {tensor.device for tensor in self.inputs.values()}:
            interface = interface_of(device)
            event = interface.Event()
            event.record(interface.current_stream(device))
            event.synchronize()

    def export(self, position: int) -> Any:
        """A result as a capsule."""
        return to_dlpack(self.results[position])

    @contextlib.contextmanager
    def on_stream(self, stream: int | None) -> Iterator[None]:
        """Take the lender's CUDA stream for the caller's, so that events order the work and the host never waits."""
        device = next(iter(self.inputs.values())).device
        with running_on([] if stream is None else [(device, torch.cuda.ExternalStream(stream, device))]):
            yield


class LentFrame(Frame):
    """An op's frame in which the loan replaces some operands. Those in `host` only hold their places."""

    def __init__(self, host: Frame, loan: Loan) -> None:
        forms, sources = list(host.forms), list(host.sources)
        for position, tensor in loan.inputs.items():
            dtype = str(tensor.dtype).removeprefix("torch."), tensor.element_size()
            forms[position], sources[position] = (dtype, tuple(tensor.shape)), _address(tensor)
            host.output(position, ())
        super().__init__(tuple(forms), sources)
        self.devices = device_types(sources)
        self.has_fixed_shapes = host.has_fixed_shapes
        self._host = host
        self._loan = loan

    def output(self, index: int, shape: Sequence[int]) -> Address:
        if index not in self._loan.inputs:
            return self._host.output(index, shape)
        if index not in self._loan.results:
            self._loan.results[index] = self._loan.inputs[index].new_empty(shape)
        check_compiled_shape(tuple(self._loan.results[index].shape), shape)
        return _address(self._loan.results[index])

    def outputs_like_inputs(self) -> list[Address]:
        return [self.output(index, shape) for index, (_, shape) in enumerate(self.forms)]


def fill(lent: Any, values: Any) -> None:
    """Copy a NumPy array into a lent tensor, on the current stream and without waiting for it."""
    target, source = from_dlpack(lent), torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


class Header(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))

    @classmethod
    def of(cls, capsule: Any) -> "Header":
        """It can be changed until the capsule is consumed."""
        return cls.from_address(_capsule_pointer(capsule, b"dltensor"))


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(tensor: Tensor) -> Address:
    """A graph may place the op on the CPU although a GPU is at hand. Its tensors are contiguous then."""
    return OnDevice(tensor, tensor.data_ptr()) if tensor.device.type in BACKENDS else tensor.data_ptr()
