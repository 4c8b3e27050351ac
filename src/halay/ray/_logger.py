"""Horovod's way for a worker to send values to the driver."""

import warnings
from typing import Any

_queue: Any = None


def configure(queue: Any) -> None:
    """Have `log` put this process's values into `queue`, such as a `ray.util.queue.Queue`."""
    global _queue
    _queue = queue


def log(info_dict: dict[Any, Any]) -> None:
    if _queue is None:
        warnings.warn("ray_logger.log() drops its values until ray_logger.configure(queue) is called.", stacklevel=2)
    else:
        _queue.put(info_dict)
