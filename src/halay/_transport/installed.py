"""Which of torch's back ends this process can use, and the notice for a device that has none."""

import importlib.util

from halay._errors import notice

_staged_types: set[str] = set()


def has_backend(name: str) -> bool:
    """Imports torch, if it is installed."""
    if importlib.util.find_spec("torch") is None:
        return False
    import torch.distributed as dist

    return bool(dist.is_available() and dist.is_backend_available(name))


def say_staged(device_type: str, reason: str) -> None:
    """Only the first call for a type of device prints."""
    if device_type not in _staged_types:
        _staged_types.add(device_type)
        notice(f"{device_type} tensors travel through host memory, which is slower: {reason}")
