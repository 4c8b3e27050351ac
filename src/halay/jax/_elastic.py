"""Elastic training: a state of pytrees, and the decorator that calls the training function again."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from halay._elastic import loop
from halay._elastic.object_state import ObjectState
from halay._errors import HorovodInternalError, HostsUpdatedInterrupt
from halay._graphs import accumulation
from halay._runtime import current
from halay.jax._job import drain, forget_stale_traces
from halay.jax._order import synchronize, synchronized
from halay.jax._trees import Tree, holds_arrays

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate a training function whose first argument is a state.

    The state is synced before each call. When a worker is lost, the state goes back to its last commit and the function
    is called again. When one joins or leaves, the same happens at the next commit, and nothing is undone.
    """

    @loop.run
    @functools.wraps(func)
    def attempt(*args: Any, **kwargs: Any) -> _Result:
        forget_stale_traces()
        session = current.require_session()
        try:
            with synchronized():  # The last steps may fail too.
                return func(*args, **kwargs)
        except Exception as error:
            # After the script's own error, the peers may never make the calls that are in flight.
            if isinstance(error, HorovodInternalError | HostsUpdatedInterrupt) or session.has_failed_a_call:
                drain()
            raise

    @functools.wraps(func)
    def wrapper(*args: Any, **kwargs: Any) -> _Result:
        synchronize()  # A newcomer's own steps must end before it joins.
        return attempt(*args, **kwargs)

    return wrapper


class JaxState(ObjectState):
    """Each keyword becomes an attribute, which is committed, restored and synced: a pytree, or any other value.

    A commit waits for the steps in flight and copies the arrays to the host, so a step may donate them. Restoring and
    syncing replace the attributes, so read them from the state each time.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__()
        synchronize()
        self._trees: dict[str, Tree] = {}
        for name, value in kwargs.items():
            if holds_arrays(value) and not hasattr(JaxState, name):
                setattr(self, name, value)
                self._trees[name] = Tree(self, name)
        self._add({name: value for name, value in kwargs.items() if name not in self._trees}, self._trees)

    def on_reset(self) -> None:
        forget_stale_traces()
        super().on_reset()

    def check_host_updates(self) -> None:
        synchronize()
        super().check_host_updates()

    def save(self) -> None:
        synchronize()
        super().save()

    def restore(self) -> None:
        drain()
        super().restore()

    def sync(self) -> None:
        synchronize()
        forget_stale_traces()
        trees = self._trees.values()
        if means := accumulation.pool([held for tree in trees for held in tree.accumulators()], self._commit_number):
            remaining = iter(means)
            for tree in trees:
                tree.set_accumulators(remaining)
        super().sync()
