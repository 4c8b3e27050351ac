"""Why an operation on a cluster was refused or has failed. Each text names the cause and the fix."""

from typing import Any


class ClusterError(Exception):
    """Something failed that was asked for correctly.

    `text` suits the console too. `str()` adds `command_hint`, which says what to type on the command line.
    """

    def __init__(self, text: str, *, command_hint: str = "") -> None:
        super().__init__(f"{text} {command_hint}" if command_hint else text)
        self.text = text

    def __reduce__(self) -> tuple[Any, ...]:
        """The console gets it from another process. Pickle would call a subclass's constructor with `args`."""
        return _rebuild, (type(self), self.args), vars(self)


class BadRequestError(ClusterError):
    def __init__(self, field: str, text: str, *, command_hint: str = "") -> None:
        super().__init__(text, command_hint=command_hint)
        self.field = field  # As `Request` names it, so that a form can point at it.


class NotFoundError(ClusterError):
    pass


class WrongStateError(ClusterError):
    """As with a command for a cluster that is stopped."""


def _rebuild(kind: type[ClusterError], args: tuple[object, ...]) -> ClusterError:
    return kind.__new__(kind, *args)
