"""What a binding needs to know about devices."""

from halay._config import read_device_backends
from halay._runtime import current
from halay._transport import installed

# The types of device that have a back end. Read at import: a graph may be built before init(), and a small allreduce
# has no time for a look-up.
BACKENDS = read_device_backends()


def say_staged(device_type: str, reason: str) -> None:
    """For a binding that copies a device's tensors to the host itself. One rank speaks for the job."""
    if current.session is not None and current.session.placement.rank == 0:
        installed.say_staged(device_type, reason)
