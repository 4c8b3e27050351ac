"""Orders Halay's work on a device after the caller's, and the caller's later work after Halay's.

All of it is done with events, so the host never waits for the device.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from halay._config import THREAD_NAME
from halay._request import Addresses, OnDevice

_STREAM_NAMES = ("Stream", "Event", "stream", "current_stream")


def interface_of(device: torch.device) -> Any:
    """`torch.cuda`, or its like for another type of device."""
    module = getattr(torch, device.type)
    return module if all(hasattr(module, name) for name in _STREAM_NAMES) else _InOrder(module)


class _InOrder:
    """For a device without streams. It does all work in the order given, so there is nothing to wait for."""

    def __init__(self, module: Any) -> None:
        self.set_device = getattr(module, "set_device", lambda device: None)
        self.Stream = self.current_stream = self.Event = _Nothing
        self.stream = contextlib.nullcontext


class _Nothing:
    """Both the stream and the event of such a device."""

    def __init__(self, device: torch.device | None = None) -> None:
        pass

    def record(self, stream: object) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    def query(self) -> bool:
        return True


def choose_device(device_type: str, index: int = -1) -> torch.device:
    """For a negative index, this thread's current device."""
    if device_type == "cpu":
        return torch.device(device_type)
    return torch.device(device_type, index if index >= 0 else getattr(torch, device_type).current_device())


@functools.cache
def own_stream(device: torch.device) -> Any:
    """One for all process sets, so that the device runs their collectives in the order of their launches."""
    return interface_of(device).Stream(device)


@contextlib.contextmanager
def running_on(streams: Iterable[tuple[torch.device, Any]]) -> Iterator[None]:
    """Make each stream its device's current one, and the last device the current device."""
    with contextlib.ExitStack() as stack:
        for device, stream in streams:
            settle_on(device)
            stack.enter_context(interface_of(device).stream(stream))
        yield


def settle_on(device: torch.device) -> None:
    """A thread starts on GPU 0. If one of Halay's went back there, every rank would take memory on that GPU."""
    # Not current_thread(), which would register a framework's thread as one that could make calls for ever.
    if any(thread.name == THREAD_NAME and thread.ident == threading.get_ident() for thread in threading.enumerate()):
        interface_of(device).set_device(device)


def record(device: torch.device, stream: Any) -> Any:
    event = interface_of(device).Event()
    event.record(stream)
    return event


def on_devices(*lists: Addresses) -> list[OnDevice]:
    return [address for addresses in lists for address in addresses if type(address) is OnDevice]


@dataclass(eq=False, slots=True)
class Mark:
    """Two points in the work of one device: where some tensors are ready for Halay, and where it is done with them."""

    device: torch.device
    ready: Any
    done: Any = None


class Handover:
    """The way of one request's tensors from the caller's streams to Halay's, and back."""

    def __init__(self, device_types: Iterable[str], sources: Addresses, targets: Addresses) -> None:
        addresses = on_devices(sources, targets)
        devices = {address.tensor.device for address in addresses} or set(map(choose_device, device_types))
        self._streams = {device: interface_of(device).current_stream(device) for device in devices}
        self._marks: list[Mark] = []
        self._mark(addresses)

    def prepare(self, make: Callable[[], tuple[Addresses, Addresses]]) -> tuple[Addresses, Addresses]:
        """Tensors are made as if by the caller, since the allocator ties memory to the stream that asks for it."""
        with running_on(self._streams.items()):
            sources, targets = make()
            self._mark([address for address in on_devices(sources, targets) if address.mark not in self._marks])
        return sources, targets

    def take_back(self) -> None:
        """Whatever this thread's current streams do from now on sees the results."""
        for mark in self._marks:
            if mark.done is not None:
                interface_of(mark.device).current_stream(mark.device).wait_event(mark.done)

    def _mark(self, addresses: list[OnDevice]) -> None:
        marks: dict[torch.device, Mark] = {}
        for address in addresses:
            device = address.tensor.device
            if device not in marks:
                marks[device] = Mark(device, record(device, interface_of(device).current_stream(device)))
            address.mark = marks[device]
        self._marks += marks.values()


class OwnStreams:
    """Runs work on Halay's streams. `device` does the work; a rank may have tensors on others too."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_done: Any = None

    @contextlib.contextmanager
    def launching(self, sources: Addresses, targets: Addresses) -> Iterator[None]:
        addresses = on_devices(sources, targets)
        marks: set[Mark] = {address.mark for address in addresses}
        others = {mark.device for mark in marks} - {self._device}
        streams = {device: own_stream(device) for device in (*others, self._device)}
        # Inference mode, because only there may any tensor be written, whichever mode it was made in.
        with running_on(streams.items()), torch.inference_mode():
            for mark in marks:
                streams[mark.device].wait_event(mark.ready)
            if hasattr(interface_of(self._device), "empty_cache"):
                # The allocator would reuse a tensor's memory as soon as the caller drops it, as with a lost handle.
                for address in set(addresses):
                    address.tensor.record_stream(streams[address.mark.device])
            yield
            done = {device: record(device, stream) for device, stream in streams.items()}
        for mark in marks:
            mark.done = done[mark.device]
        self._last_done = done[self._device]

    def is_idle(self) -> bool:
        """Whether the device has finished all that was launched."""
        settle_on(self._device)
        return self._last_done is None or bool(self._last_done.query())
