"""Carries one process set's tensors on one type of device. The members agree on each call over the host's transport."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from halay._errors import HorovodInternalError
from halay._request import Address, Addresses, OnDevice
from halay._transport.devices import backends
from halay._transport.devices.carriers import BackendCarrier, StagingCarrier, stage
from halay._transport.devices.streams import OwnStreams
from halay._transport.devices.watch import WatchedGroup
from halay._transport.installed import say_staged
from halay._transport.interface import Transport
from halay._transport.store import build_with_store


class DeviceTransport:
    """Has the data methods of `Transport`. They return once the work is launched, and leave its end in the marks."""

    def __init__(
        self,
        host: Transport,
        backend: str,
        device: torch.device,
        ranks: Sequence[int],
        me: int,
        address: str,
        is_driven: Callable[[], bool],
    ) -> None:
        """All members make it at the same point of their rounds."""
        self._streams = OwnStreams(device)
        self._group: WatchedGroup | None = None
        self._carrier: BackendCarrier | StagingCarrier
        obstacle = backends.find_obstacle(backends.exchange_offers(backend, device, host.exchange), ranks)
        if obstacle is not None:
            if me == 0:
                say_staged(device.type, obstacle)
            self._carrier = StagingCarrier(host)
            return
        try:
            connect = functools.partial(backends.connect, backend, device, ranks, me, address)
            group, store = build_with_store(connect, host.exchange)
        except RuntimeError as error:
            raise HorovodInternalError(
                f"Rank {ranks[me]} could not connect the {backend} back end on {device}: {error}\n"
                f"To go through host memory instead, set HALAY_DEVICE_BACKENDS={device.type}:{backends.HOST}."
            ) from error
        self._group = WatchedGroup(backend, group, store, host, is_driven, self._streams.is_idle)
        self._carrier = BackendCarrier(self._group, device, me, len(ranks))

    def allreduce(self, layouts: bytes, sources: Addresses, targets: Addresses, /) -> None:
        with self._streams.launching(sources, targets):
            self._carrier.allreduce(layouts, _tensors(sources), _tensors(targets))

    def broadcast(self, layouts: bytes, sources: Addresses, targets: Addresses, root: int, /) -> None:
        with self._streams.launching(sources, targets):
            self._carrier.broadcast(layouts, _tensors(sources), _tensors(targets), root)

    def reducescatter(self, layout: bytes, source: Addresses, target: Addresses, shares: Sequence[int], /) -> None:
        with self._streams.launching(source, target):
            self._carrier.reducescatter(layout, _tensors(source), _tensors(target), shares)

    def allgather(self, source: Address | None, target: Address | None, shares: Sequence[int], /) -> None:
        with self._streams.launching([source], [target]):
            self._carrier.allgather(_tensor(source), _tensor(target), shares)

    def alltoall(
        self,
        source: Address | None,
        sent: Sequence[int],
        target: Address | None,
        received: Sequence[int],
        longest: int,
        /,
    ) -> None:
        with self._streams.launching([source], [target]):
            self._carrier.alltoall(_tensor(source), sent, _tensor(target), received, longest)

    def in_host_memory(
        self, sources: Addresses, targets: Addresses, work: Callable[[Addresses, Addresses], object]
    ) -> None:
        """For what no back end can do. `work` gets the addresses of copies."""
        with self._streams.launching(sources, targets):
            stage(_tensors(sources), _tensors(targets), work)

    def wait_until_ended(self) -> None:
        if self._group is not None:
            self._group.wait_until_ended()


def _tensor(address: Address | None) -> Any:
    assert address is None or isinstance(address, OnDevice)
    return None if address is None else address.tensor


def _tensors(addresses: Addresses) -> list[Any]:
    return list(map(_tensor, addresses))
