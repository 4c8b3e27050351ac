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
        advice = ". Import a binding, as in: import horovod.torch as hvd" if name == "init" else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")


del TYPE_CHECKING
