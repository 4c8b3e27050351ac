"""What an elastic job must be able to do with its training state."""

from collections.abc import Callable, Iterable
from typing import Any

from halay._elastic import preemption
from halay._errors import HostsUpdatedInterrupt
from halay._runtime import current, membership


class State:
    """The base of all states. A subclass defines `save`, `restore` and `sync`, and may define `reset`."""

    def __init__(
        self, bcast_object: Callable[..., Any] | None = None, get_rank: Callable[[], int] | None = None
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._is_told_of_update = False
        # The number of the commit that `restore` goes back to. It is negative until `elastic.run` has synced the state.
        self._commit_number = -1
        # A script's states are known by the order in which it first gives them to an elastic function.
        self._number = 0
        # Set while an elastic function runs with this state. Outside one, nothing could catch an interrupt.
        self._on_commit: Callable[[], None] | None = None

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have these called whenever the job's ranks have changed, before the state is synced."""
        listed = list(callbacks) if isinstance(callbacks, Iterable) else None
        if listed is None or not all(map(callable, listed)):  # It would otherwise show only once a worker is lost.
            raise TypeError(f"register_reset_callbacks takes a list of functions, not {callbacks!r}.")
        self._reset_callbacks += listed

    def on_reset(self) -> None:
        self._is_told_of_update = False
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: object = None, update_res: object = None) -> None:
        """Make the next `check_host_updates` raise, on every rank."""
        self._is_told_of_update = True

    def commit(self) -> None:
        """Make the present state the one to go back to after a failure, and then `check_host_updates`."""
        self._record()
        if self._on_commit is not None:
            self._on_commit()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raise `HostsUpdatedInterrupt` if a worker is about to join or leave. Every rank must call it."""
        is_asked = self._on_commit is not None and (preemption.is_noticed() or membership.is_change_pending())
        wants_change = self._is_told_of_update or is_asked
        if any(current.require_member().agree("state.commit() or check_host_updates()", "", b"!" * wants_change)):
            self._is_told_of_update = False
            raise HostsUpdatedInterrupt

    def save(self) -> None:
        """Copy the state to where `restore` finds it."""
        raise NotImplementedError(f"{type(self).__name__} must define save().")

    def restore(self) -> None:
        """Undo what has changed since the last `save`."""
        raise NotImplementedError(f"{type(self).__name__} must define restore().")

    def sync(self) -> None:
        """Give every rank the state of rank 0, which holds the newest commit."""
        raise NotImplementedError(f"{type(self).__name__} must define sync().")

    def reset(self) -> None:
        """Adapt to a new rank and size. It is called before the reset callbacks."""

    def _record(self) -> None:
        self.save()
        if self._commit_number >= 0:
            self._commit_number += 1
