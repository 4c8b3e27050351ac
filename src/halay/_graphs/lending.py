"""Whether a framework's tensors on a device can be lent to torch, whose back ends then carry them."""

import functools
import importlib

from halay._api.devices import BACKENDS, say_staged
from halay._transport.installed import has_backend


def can_lend(device_type: str) -> bool:
    """If not, they are copied to the host, and the user is told so once."""
    if device_type == "cpu" and device_type not in BACKENDS:
        return False
    obstacle = _find_obstacle(device_type)
    if obstacle is not None:
        say_staged(device_type, obstacle)
    return obstacle is None


@functools.cache
def _find_obstacle(device_type: str) -> str | None:
    backend = BACKENDS.get(device_type, "host")
    if backend == "host":
        return "HALAY_DEVICE_BACKENDS names no back end for them."
    try:
        if not has_backend(backend):
            return f"Halay reaches {backend} through PyTorch. Install a build of PyTorch that has it."
        if not importlib.import_module(f"torch.{device_type}").is_available():
            return f"Halay reaches {backend} through PyTorch, which finds no device. Install a build for this driver."
    except (ImportError, OSError) as error:
        return f"Halay reaches {backend} through PyTorch, which does not load: {error}"
    return None
