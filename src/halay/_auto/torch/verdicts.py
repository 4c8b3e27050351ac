"""How the ranks agree on the outcome of something that each has tried."""

from typing import TypeVar

import numpy as np

import halay.numpy as hvd
from halay._auto.torch.axes import Obstacle
from halay._errors import HorovodInternalError, MismatchError

_Note = TypeVar("_Note")


def agree(note: _Note) -> list[_Note]:
    """A rank that has failed early finds the others in a batch norm. That call then fails, and they come here too."""
    while True:
        try:
            return hvd.allgather_object(note)
        except MismatchError:
            continue


def any_rank(is_true: bool) -> bool:
    """The same, and quicker."""
    while True:
        try:
            return bool(hvd.allreduce(np.array([is_true]), op=hvd.Max)[0])
        except MismatchError:
            continue


def describe(error: Exception) -> str:
    """As an obstacle. The loss of a rank is none, and is raised again."""
    if isinstance(error, HorovodInternalError) and not isinstance(error, MismatchError):
        raise error
    if isinstance(error, Obstacle):
        return str(error)
    first_line = str(error).strip().partition("\n")[0][:160].rstrip(".")
    return f"on a share of the rows it fails with {type(error).__name__}: {first_line}"
