"""Distributed training with Horovod's API. Import a binding: `halay.torch` or `halay.numpy`."""

from halay._version import VERSION as __version__

__all__ = ["__version__"]
