"""`--split-data`: each rank loads its rows of each batch of a `DataLoader`, and the script sees only those."""

import collections
import contextlib
import dis
import functools
import itertools
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from halay._auto.generators import PythonGenerators
from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.rows import own_share
from halay._auto.torch import trees
from halay._auto.torch._compat import with_batch_sampler
from halay._auto.torch.memory import Generators
from halay._errors import notice

# What this rank's last batch counts for, where the mean over the ranks is 1.
weight = 1.0
# Each loader's twin is kept, since it may have persistent workers.
_twins: weakref.WeakKeyDictionary[DataLoader[Any], DataLoader[Any]] = weakref.WeakKeyDictionary()
_models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_backward_passes = 0
_batch_shapes: set[torch.Size] = set()


def note_model(module: nn.Module) -> None:
    _models[id(module)] = module


def note_backward() -> None:
    global _backward_passes
    _backward_passes += 1


def is_like_batch(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 1 and tensor.shape in _batch_shapes


def install() -> None:
    wrap((DataLoader, "__iter__"), _iterate)


def _iterate(plain: Callable[[DataLoader[Any]], Any], loader: DataLoader[Any]) -> Any:
    # An evaluation gets whole batches. Its figures are then right, and every rank decides alike on them.
    if not lockstep.can_meet or not torch.is_grad_enabled() or isinstance(loader.batch_sampler, _Shares):
        return plain(loader)
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        what = f"The DataLoader of {type(loader.dataset).__name__}"
        ledger.note_unsplit(what, "it has no indices to deal out", "Every rank loads and computes all of it")
        return plain(loader)
    return _Batches(loader, plain)


class _Shares:
    """A batch sampler. Rank 0's decides, so the shares of a batch never overlap."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._batches: Any = loader.batch_sampler
        self._usual_rows = loader.batch_size or 0
        self._place = f"the next batch of {type(loader.dataset).__name__}"
        self.weights: collections.deque[float] = collections.deque()
        self.begins_whole = False
        self.dealt = 0
        self._apart: contextlib.ExitStack | None = None

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Each rank loads other samples, so the seeds and files that those ask for are its own."""
        with contextlib.ExitStack() as self._apart:
            self._apart.enter_context(lockstep.apart())
            try:
                yield
            finally:
                self._apart = None

    def _meet(self, batch: Any) -> list[Any] | None:
        if self._apart is not None:
            self._apart.close()
        notes = lockstep.meet(self._place, batch) if lockstep.can_meet else None
        if self._apart is not None:
            self._apart.enter_context(lockstep.apart())
        return notes

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        self.weights.clear()
        batches = iter(self._batches if lockstep.is_leader else ())
        passes_before = _backward_passes
        for number in itertools.count():
            modes = {model.training for model in _models.values()}
            is_evaluating = _backward_passes == passes_before and modes == {False}
            own = next(batches, None), is_evaluating or (self.begins_whole and not number)
            notes = self._meet(own)
            batch, is_whole = notes[0] if notes else own
            if batch is None:
                return
            if notes is None or is_whole or self._is_too_small(len(batch)):
                self.weights.append(1.0)
                yield batch
            else:
                share = own_share(len(batch))
                self.dealt += 1
                self.weights.append(share.own * lockstep.size / share.rows)
                yield share.take(batch)

    def _is_too_small(self, rows: int) -> bool:
        """A short batch must leave no rank with a single row, which batch norm refuses."""
        self._usual_rows = max(self._usual_rows, rows)
        return rows < lockstep.size * (2 if rows < self._usual_rows else 1)


class _Batches:
    def __init__(self, loader: DataLoader[Any], plain: Callable[[DataLoader[Any]], Any]) -> None:
        if loader not in _twins or not loader.persistent_workers:
            _twins[loader] = with_batch_sampler(loader, _Shares(loader))
        self._loader, self._plain = _twins[loader], plain
        self._shares = cast(_Shares, self._loader.batch_sampler)
        self._iterator: Any = None
        self._before = _backward_passes, self._shares.dealt
        self._leave: weakref.finalize[[], _Batches] | None = None

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        global weight
        if self._leave is None or not self._leave.alive:
            _randomness.enter()
            self._leave = weakref.finalize(self, _randomness.leave)
            self._leave.atexit = False
        is_peek = self._iterator is None and _is_calling_next(sys._getframe(1))
        if self._iterator is None:
            self._shares.begins_whole = is_peek
            self._iterator = self._plain(self._loader)
        try:
            with ledger.sharing(1 if is_peek else lockstep.size), self._shares.loading():
                batch = next(self._iterator)
        except StopIteration:
            self._leave()
            if _backward_passes == self._before[0] and self._shares.dealt > self._before[1]:
                _warn_of_partial_results()
            raise
        _batch_shapes.clear()
        _batch_shapes.update(tensor.shape for tensor in trees.flatten(batch)[0])
        weight = self._shares.weights.popleft()
        if is_peek:
            self._leave()
        elif not lockstep.is_alone:
            ledger.note_split(f"the DataLoader of {type(self._loader.dataset).__name__}")
        return batch


@functools.cache
def _warn_of_partial_results() -> None:
    text = (
        "A loop over a DataLoader trained nothing, and saw only rank 0's share of each batch. For results on all "
        "samples, put the loop under torch.no_grad() or call model.eval() before it."
    )
    notice(text)
    ledger.remark(text)


def _is_calling_next(frame: FrameType) -> bool:
    """Tutorials look at `next(iter(loader))` before they train, and count on the batch size there."""
    return "next" in frame.f_code.co_names and "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


class _Randomness:
    """In a loop over shares each rank draws numbers of its own. After it they agree again, as `random_split` needs."""

    def __init__(self) -> None:
        self.loops = 0
        self._common: tuple[Generators | PythonGenerators, ...] = ()

    def enter(self) -> None:
        self.loops += 1
        if self.loops == 1:
            seed = int(torch.randint(2**31, (), device="cpu")) + lockstep.rank
            self._common = Generators(), PythonGenerators()
            with lockstep.apart():  # Otherwise every rank would get rank 0's seed.
                for set_seed in (torch.manual_seed, random.seed, np.random.seed):
                    set_seed(seed)

    def leave(self) -> None:
        self.loops -= 1
        if not self.loops:
            for generators in self._common:
                generators.restore()


_randomness = _Randomness()


def is_in_loop() -> bool:
    return _randomness.loops > 0
