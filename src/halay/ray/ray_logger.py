"""Horovod's way for a worker to send values to the driver."""

from halay.ray._logger import configure, log

__all__ = ["configure", "log"]
