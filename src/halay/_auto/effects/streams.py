"""A stream of which only rank 0's counts. Every rank reads what that does."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from halay._auto.effects import single


class SharedStream:
    """`is_live` says that this rank's own stream has a writer too, which would block if nobody read."""

    def __init__(self, what: str, stream: Any, is_live: bool = False) -> None:
        self._what, self._stream, self._is_live = what, stream, is_live

    def __getattr__(self, name: str) -> Any:
        if name.startswith("readinto"):  # A reader such as pickle then makes do with `read`.
            raise AttributeError(name)
        member = getattr(self._stream, name)
        if name == "buffer":
            return SharedStream(self._what, member, self._is_live)
        return self._shared(member) if name in ("read", "read1", "readline", "readlines", "peek", "isatty") else member

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def _shared(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            def read() -> Any:
                return method(*args)

            meanwhile = read if self._is_live else single.nothing
            return single.share(self._what, read, meanwhile=meanwhile, otherwise=read, reads=True)

        return call
