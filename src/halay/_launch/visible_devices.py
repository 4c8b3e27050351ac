"""`--visible-devices-env`: one device for each rank, in a variable such as CUDA_VISIBLE_DEVICES."""

import contextlib
import glob
import os
import re
from collections.abc import Collection, Mapping

from halay._launch.job import LaunchError, VisibleDevices

# Drivers and schedulers say "no device" with these. CUDA reads a list only up to such an entry.
_NO_DEVICE = re.compile(r"-\d+|NoDevFiles|none|void")
_RANGE = re.compile(r"(\d{1,4})-(\d{1,4})")


class HostDevices:
    def __init__(self, wish: VisibleDevices, host: str, own: Mapping[str, str]) -> None:
        """`own` holds the variables that the host's login or its scheduler has set."""
        self.variable = wish.variable
        self._listed = wish.listed if wish.is_assigned else own.get(wish.variable, wish.listed)
        self._host = host
        self._if_any = wish.if_any

    def count_gpus(self) -> int:
        if self._listed is None or self._listed == "all":
            return len(attached_gpus())
        first = self._listed.partition(",")[0].strip()
        return 0 if not first or _NO_DEVICE.fullmatch(first) else len(self._parse(self._listed))

    def variables(self, local_size: int) -> list[dict[str, str]]:
        """By local rank."""
        if self._if_any:
            if not (gpus := self.count_gpus()):
                return [{}] * local_size
            if gpus < local_size:
                raise LaunchError(
                    f"{self._host} has {gpus} GPU{'s' * (gpus > 1)} for {local_size} ranks, and each rank needs its "
                    f"own. Start fewer ranks there, or put {self.variable}= before the command to use the cores."
                )
        return [{self.variable: device} for device in self.for_ranks(local_size)]

    def for_ranks(self, count: int) -> list[str]:
        """By local rank."""
        if self._listed is None or self._listed == "all":
            return [str(number) for number in range(count)]
        devices = self._parse(self._listed)
        if len(devices) < count:
            raise LaunchError(
                f"{self._quote()}, but its {count} ranks need a device each. "
                "List more devices, or start fewer ranks there."
            )
        return devices[:count]

    def for_worker(self, slot: int, taken: Collection[str]) -> str:
        """The device of its slot, unless a worker that had that number earlier still holds it."""
        devices = self.for_ranks(max(slot, len(taken)) + 1)
        return next(device for device in (devices[slot], *devices) if device not in taken)

    def _parse(self, listed: str) -> list[str]:
        devices: list[str] = []
        for entry in filter(None, map(str.strip, listed.split(","))):
            if _NO_DEVICE.fullmatch(entry):
                break
            span = _RANGE.fullmatch(entry)
            if span and int(span[1]) > int(span[2]):
                raise LaunchError(f"{self._quote()}, but a range counts upward. Write {span[2]}-{span[1]}.")
            devices += map(str, range(int(span[1]), int(span[2]) + 1)) if span else [entry]
        if not devices:
            raise LaunchError(f"{self._quote()}, which hides every device. List the devices to use, or unset it.")
        if len(set(devices)) < len(devices):
            raise LaunchError(f"{self._quote()}, so two ranks could get the same device. List each device once.")
        return devices

    def _quote(self) -> str:
        return f"{self.variable} is {self._listed!r} on {self._host}"


def attached_gpus() -> list[str]:
    """Their device files, by number. A container or a cgroup may hold some back, so only those that open count."""
    devices = []
    for path in glob.glob("/dev/nvidia[0-9]*"):
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_RDWR))
            devices.append(path)
    return sorted(devices, key=lambda path: (len(path), path))
