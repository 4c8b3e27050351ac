"""Horovod's import names for Halay. Everything here is an object of `halay`."""

from typing import TYPE_CHECKING

from halay import __version__

__all__ = ["__version__", "run"]

if TYPE_CHECKING:
    from halay import run
else:
    from halay import __getattr__  # noqa: F401
