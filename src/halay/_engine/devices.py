"""A process set's transports for devices. Each is made, and torch is loaded, only when a call needs it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from halay._plan.members import Members
from halay._request import Addresses, OnDevice, Request
from halay._transport.interface import Transport

if TYPE_CHECKING:
    from halay._transport.devices.transport import DeviceTransport

# For each type, the device that this process used last, in any set.
_last_used: dict[str, Any] = {}


class Devices:
    def __init__(
        self,
        host: Transport,
        members: Members,
        me: int,
        backends: Mapping[str, str],
        address: str,
        is_driven: Callable[[], bool],
    ) -> None:
        self._host = host
        self._backends = backends
        self._place = (members.ranks, me, address, is_driven)
        self._transports: dict[str, DeviceTransport] = {}
        # The number of the device that stands in for a member that has joined, or -1.
        self.joined_on = -1

    def hand_over(self, request: Request) -> None:
        """On the caller's thread, whose current streams make the request's tensors."""
        from halay._transport.devices.streams import Handover

        request.handover = Handover(filter(None, set(request.signature.devices)), request.sources, request.targets)

    def transport(self, device_type: str, sources: Addresses) -> "DeviceTransport":
        """Only within a call that the members have agreed on, as the first one connects them."""
        if device_type not in self._transports:
            from halay._transport.devices.backends import HOST
            from halay._transport.devices.transport import DeviceTransport

            device = _last_used[device_type] = self._choose_device(device_type, sources)
            backend = self._backends.get(device_type, HOST)
            self._transports[device_type] = DeviceTransport(self._host, backend, device, *self._place)
        return self._transports[device_type]

    def wait_until_ended(self) -> None:
        for transport in list(self._transports.values()):
            transport.wait_until_ended()

    def _choose_device(self, device_type: str, sources: Addresses) -> Any:
        from halay._transport.devices.streams import choose_device

        given = next((source.tensor.device for source in sources if isinstance(source, OnDevice)), None)
        if given is None and self.joined_on < 0:
            given = _last_used.get(device_type)
        return given or choose_device(device_type, self.joined_on)
