"""Gives freed memory back, and tells the report how much was spread and how much a rank needed."""

import ctypes
import resource
import weakref

import torch
from torch import nn

from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.shard.tensor import Spread

_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 2**20

# The bytes of parameters, spread and in all, of the largest model that has been called.
_largest = (0, 0)
_counted: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


def install() -> None:
    # glibc keeps freed blocks of up to 32 MiB. Pieces then settle in the holes that whole tensors have left, the next
    # whole tensor no longer fits there, and the heap grows by about the size of the model.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
    ledger.remark(_summary)


def note_model(model: nn.Module) -> None:
    global _largest
    if id(model) not in _counted:
        _counted[id(model)] = model
        sizes = [(p.nbytes, isinstance(p, Spread)) for p in model.parameters() if not nn.parameter.is_lazy(p)]
        _largest = max(_largest, (sum(size for size, is_spread in sizes if is_spread), sum(size for size, _ in sizes)))


def _summary() -> str:
    spread, total = _largest
    peak = f"Rank 0's peak memory: {_size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)}"
    if torch.cuda.is_initialized():
        peak += f", and {_size(torch.cuda.max_memory_allocated())} on its GPU"
    if not spread:
        return f"Spread: nothing, since no model with a large parameter was called. {peak}."
    own = total - spread + spread / lockstep.size
    return (
        f"Spread: {_size(spread)} of the largest model's {_size(total)} of parameters, with their gradients and "
        f"optimizer state. A rank holds {_size(own)} of these parameters.\n  {peak}."
    )


def _size(nbytes: float) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"
