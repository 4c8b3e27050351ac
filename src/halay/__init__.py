"""Distributed training with Horovod's API. Import a binding: `halay.torch`, `tensorflow`, `keras`, `jax` or `numpy`."""

from halay._coexistence import warn_if_horovod_is_installed as _warn_if_horovod_is_installed
from halay._version import VERSION as __version__

__all__ = ["__version__", "run"]

TYPE_CHECKING = False  # Importing `typing` here would delay the launcher's agent.
if TYPE_CHECKING:
    from halay._launch.function import run
else:

    def __getattr__(name: str) -> object:
        # Every rank imports this package, and none of them needs the launcher.
        if name == "run":
            from halay._launch.function import run

            return run
        advice = ". Import a binding, as in: import halay.torch as hvd" if name == "init" else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")


del TYPE_CHECKING
_warn_if_horovod_is_installed()
