"""The callbacks of elastic training. A binding joins each with its Keras's `Callback`, as in `callbacks`."""

import operator
import weakref
from typing import Any, TypeVar

from halay._api.basics import rank
from halay._elastic.state import State
from halay._errors import notice
from halay._keras import _compat
from halay._keras.backend import Backend

Logs = dict[str, Any] | None
# The attribute in which a Keras state keeps the length of the epoch that its `batch` counts in.
EPOCH_LENGTH = "_epoch_length"


class _StateCallback:
    _backend: Backend
    model: Any
    params: Any

    def __init__(self, state: Any) -> None:
        super().__init__()
        if not isinstance(state, State):
            raise TypeError(f"{type(self).__name__} needs a state, such as a KerasState, and not {state!r}.")
        self.state: Any = state
        _all.add(self)

    def _require(self, name: str) -> None:
        if not hasattr(self.state, name):
            raise ValueError(f"{type(self).__name__} needs a state with `{name}`. Create the state with {name}=0.")


_all: weakref.WeakSet[_StateCallback] = weakref.WeakSet()
_Kind = TypeVar("_Kind", bound=_StateCallback)


def _in_fit(params: Any, kind: type[_Kind]) -> list[_Kind]:
    """The callbacks of one fit() have the same `params`, and know nothing else of each other."""
    return [found for found in _all if isinstance(found, kind) and params and getattr(found, "params", None) is params]


def number_epoch(params: Any, epoch: int) -> int:
    """An epoch's number in the whole training, although a fit() that resumes it may count from 0."""
    return max((callback._number(epoch) for callback in _in_fit(params, UpdateEpochState)), default=epoch)


class CommitState(_StateCallback):
    """Commits the state every `batches_per_commit` batches, and at the end of each epoch.

    The state's batch and epoch are brought up to date first, wherever their callbacks stand in the list.
    """

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        if operator.index(batches_per_commit) < 1:
            raise ValueError(f"batches_per_commit must be 1 or more, not {batches_per_commit}.")
        self.batches_per_commit = batches_per_commit
        self.batches_remaining = batches_per_commit

    def on_train_begin(self, logs: Logs = None) -> None:
        self.batches_remaining = self.batches_per_commit  # As on a newcomer.

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.batches_remaining -= 1
        if self.batches_remaining > 0:
            return
        self.batches_remaining = self.batches_per_commit
        counters = _in_fit(self.params, UpdateBatchState)
        for counter in counters:
            counter._count(batch + 1)
        # fit() cannot resume an epoch that has no batch left, and the epoch's own commit is next.
        if not (counters and self.params.get("steps") and batch + 1 >= self.params["steps"]):
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for batches in _in_fit(self.params, UpdateBatchState):
            batches._count(0)
        for epochs in _in_fit(self.params, UpdateEpochState):
            epochs._count(epoch)
        self.commit()

    def commit(self) -> None:
        self.state.commit()


class UpdateBatchState(_StateCallback):
    """Counts the epoch's finished batches in `state.batch`, and makes a resumed epoch go on after them."""

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self._require("batch")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        done, steps = int(self.state.batch), self.params.get("steps")
        if steps:
            # With another size an epoch may have another length. The same share of it is done.
            done = done * steps // (getattr(self.state, EPOCH_LENGTH, None) or steps)
        # fit() fails in an epoch without batches, and if its length is unknown any batch may have been the last.
        done = max(0, min(done, steps - 1) if steps else done - 1)
        is_jax = self._backend.keras.backend.backend() == "jax"
        if done and not _compat.skip_batches(self.model, done, is_jax):
            done = 0
            if rank() == 0:
                notice("this training loop cannot leave out batches, so the interrupted epoch starts again.")
        self._count(done)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._count(batch + 1)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._count(0)

    def _count(self, done: int) -> None:
        self.state.batch = done
        if hasattr(self.state, EPOCH_LENGTH):
            setattr(self.state, EPOCH_LENGTH, self.params.get("steps"))


class UpdateEpochState(_StateCallback):
    """Counts the finished epochs in `state.epoch`, whether or not fit() is given that as its `initial_epoch`."""

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self._require("epoch")
        self._offset: int | None = None  # The earlier epochs that the running fit() does not count.

    def on_train_begin(self, logs: Logs = None) -> None:
        self._offset = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._number(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._count(epoch)

    def _count(self, epoch: int) -> None:
        self.state.epoch = self._number(epoch) + 1

    def _number(self, epoch: int) -> int:
        if self._offset is None:
            self._offset = max(0, int(self.state.epoch) - epoch)
        return self._offset + epoch
