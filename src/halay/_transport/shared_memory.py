"""The transport between the ranks of one host."""

from halay import _native
from halay._linux import memfd_create
from halay._transport.interface import OnWait


def select_kernels(level: str | None) -> None:
    if not _native.select_kernels(level):
        raise ValueError(
            f"HALAY_KERNELS is {level!r}, which this processor cannot run. Unset it to get the best level, "
            f"{_native.kernels()}."
        )


def attach(memory: int, member: int, size: int, crowded: bool, on_wait: OnWait) -> _native.Channel:
    """Take over the descriptor `memory`. `crowded` says that ranks outnumber cores."""
    try:
        return _native.Channel(memory, member, size, crowded, on_wait)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Halay cannot set up shared memory for {size} ranks: {error.strerror}. "
            "Check the limits on memory and file size (`ulimit -a`, or the container's).",
        ) from None


def attach_alone() -> _native.Channel:
    """A channel of one member, which never waits."""
    return attach(memfd_create("halay"), 0, 1, False, lambda waited: None)
