"""The key-value store through which a torch back end's members find each other.

It needs no server and no port: while the back end connects, its members swap new entries in rounds.
"""

import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import TypeVar

from torch.distributed import Store  # type: ignore[attr-defined]

from halay._config import THREAD_NAME
from halay._errors import HorovodInternalError

_Built = TypeVar("_Built")
_CONNECT_SECONDS = 300.0
_LONGEST_PAUSE_SECONDS = 0.05
_INTERRUPT_SECONDS = 5.0


class BuildError(HorovodInternalError):
    """The back end itself failed to connect."""


def build_with_store(
    build: Callable[[Store], _Built],
    exchange: Callable[[bytes], Sequence[bytes]],
    look: Callable[[Mapping[str, bytes]], None] = lambda entries: None,
    interrupt: Callable[[], None] | None = None,
) -> tuple[_Built, Store]:
    """Call `build` on every member. Keep the store for as long as the back end, which may still look into it.

    `build` runs in a thread of its own, since a back end may wait for a dead peer for ever. `look` sees the store after
    each round, and may raise. After a failure, `interrupt` is called again and again until `build` has returned.
    """
    store = _SharedStore()
    built: list[_Built] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            built.append(build(store))
        except RuntimeError as error:  # Without its traceback, which holds the parts of the back end.
            errors.append(BuildError(str(error)))
        except BaseException as error:
            errors.append(error)
        store.has_news.set()

    thread = threading.Thread(target=work, name=THREAD_NAME, daemon=True)
    thread.start()
    began = time.monotonic()
    try:
        while True:
            waited = time.monotonic() - began
            store.has_news.wait(min(0.002 + waited / 10, _LONGEST_PAUSE_SECONDS))
            store.has_news.clear()
            if errors:
                raise errors.pop()
            if waited > _CONNECT_SECONDS and not built:
                raise HorovodInternalError(
                    f"The ranks could not connect to each other in {_CONNECT_SECONDS:.0f} s. "
                    "A firewall may be in the way: `halay doctor` tests that."
                )
            posts = [json.loads(post) for post in exchange(json.dumps([bool(built), store.take_changes()]).encode())]
            store.apply([change for _, changes in posts for change in changes])
            look(store.entries)
            if all(is_built for is_built, _ in posts):
                return built[0], store
    finally:
        store.stop_sharing()
        deadline = time.monotonic() + _INTERRUPT_SECONDS
        while interrupt is not None and thread.is_alive() and time.monotonic() < deadline:
            if not built:
                interrupt()
            thread.join(0.002)
        built.clear()


class _SharedStore(Store):
    """A change takes effect when it comes back from a round, so all members see the same order."""

    def __init__(self) -> None:
        super().__init__()
        self.has_news = threading.Event()
        self._changed = threading.Condition()
        self.entries: dict[str, bytes] = {}
        self._unsent: list[tuple[str, str | int]] = []
        self._sent_count = self._round_count = 0
        self._is_shared = True

    def take_changes(self) -> list[tuple[str, str | int]]:
        with self._changed:
            changes, self._unsent = self._unsent, []
            self._sent_count += 1
            return changes

    def apply(self, changes: Sequence[tuple[str, str | int]]) -> None:
        with self._changed:
            for key, change in changes:
                self._change(key, change)
            self._round_count += 1
            self._changed.notify_all()

    def stop_sharing(self) -> None:
        with self._changed:
            self._is_shared = False
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        self._post(key, (value.encode() if isinstance(value, str) else bytes(value)).hex())

    def add(self, key: str, value: int) -> int:
        self._post(key, value)
        return int(self.get(key))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.entries[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self.entries for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.check(keys) or not self._is_shared)
        if not self.check(keys):
            raise RuntimeError(f"{keys} did not reach the store while the group was set up.")

    def num_keys(self) -> int:
        return len(self.entries)

    def _post(self, key: str, change: str | int) -> None:
        with self._changed:
            if not self._is_shared:
                self._change(key, change)
                return
            self._unsent.append((key, change))
            self.has_news.set()
            carrier = self._sent_count + 1
            self._changed.wait_for(lambda: self._round_count >= carrier or not self._is_shared)

    def _change(self, key: str, change: str | int) -> None:
        if isinstance(change, str):
            self.entries[key] = bytes.fromhex(change)
        else:
            self.entries[key] = str(int(self.entries.get(key, b"0")) + change).encode()
