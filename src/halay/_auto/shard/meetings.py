"""Makes sure, before any data moves, that all ranks are about to do the same with the same tensor."""

import contextlib
import struct
import threading
import zlib
from collections.abc import Iterator

import numpy as np

import halay.numpy as hvd
from halay._auto.lockstep import lockstep
from halay._auto.shard import _compat
from halay._auto.torch.axes import Obstacle
from halay._runtime import current

Note = tuple[float, float]

_trials = 0


@contextlib.contextmanager
def trying() -> Iterator[None]:
    """Around a model call that may be undone: a check, or a call on this rank's rows."""
    global _trials
    _trials += 1
    try:
        yield
    finally:
        _trials -= 1


def before_write() -> None:
    """A write could not be undone, and each rank would write to its piece what it has learnt from its own rows."""
    if _trials:
        raise Obstacle("it changes a spread tensor in place")


def do_ranks_agree() -> bool:
    """Whether the plain tensors at hand are the same on all ranks."""
    return lockstep.can_meet and not _compat.is_in_backward_formula()


def meet(place: str, note: Note = (0, 0)) -> list[Note]:
    _refuse_if_cut_off()
    if _trials:
        return _meet_on_trial(place, note)
    notes = lockstep.meet(place, note)
    if notes is None:
        raise RuntimeError(f"The other ranks have left. {lockstep.why_not_alone}")
    return notes


def _meet_on_trial(place: str, note: Note) -> list[Note]:
    """Here a difference only undoes the call. So does the MismatchError that comes if a rank has ended it."""
    own = np.frombuffer(struct.pack("Qdd", zlib.crc32(place.encode()), *note), np.uint64)
    posts = hvd.allgather(own[None])
    if (posts[:, 0] != own[0]).any():
        raise Obstacle("the rows decide which of its weights it uses")
    return [(first, second) for _, first, second in posts.view(np.float64).tolist()]


def where_cut_off() -> str:
    """Where this code runs, if no other rank can be reached from there."""
    if current.is_forked:
        return "in a child process, such as a data loader's worker"
    if lockstep.is_alone:
        return "after the script's last line, when the other ranks have left"
    if threading.current_thread() is not threading.main_thread() and not _compat.is_in_backward():
        return "in a thread other than the main one"
    return ""


def _refuse_if_cut_off() -> None:
    if where := where_cut_off():
        raise RuntimeError(
            f"--shard has spread this tensor over the ranks, so it cannot be read {where}. Do this in the script's "
            "main thread, or make a whole copy there first: torch.tensor(tensor.detach().cpu().numpy())."
        )
