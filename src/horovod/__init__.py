"""Horovod's import names for Halay."""

from halay import __version__

__all__ = ["__version__", "run"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from halay import run
else:

    def __getattr__(name: str) -> object:
        if name == "run":
            from halay import run

            return run
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


del TYPE_CHECKING
