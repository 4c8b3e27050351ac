"""A call's result or exception, in a form that reaches another rank whatever it holds."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any


class Outcome:
    def __init__(self, value: Any = None, error: Exception | None = None) -> None:
        self.value, self.error = value, error

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any) -> "Outcome":
        try:
            return cls(function(*args))
        except Exception as error:
            return cls(error=error)

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle that failed inside the meeting would end the job."""
        if self.error is None:
            return _unpack, (_pack(self.value), None)
        return _unpack, (None, _pack(self.error, is_tried=True) or _pack(_Likeness(self.error)))


class _Likeness:
    """Unpickles as an exception whose constructor wants other arguments than it keeps, or which holds a socket."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        kind = next(kind for kind in type(self._error).__mro__ if _pack(kind))
        members = {name: value if _pack(value, is_tried=True) else None for name, value in vars(self._error).items()}
        return _rebuild, (kind, str(self._error), members)


def _rebuild(kind: type[Exception], text: str, members: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = (text,)
    vars(error).update(members)
    return error


def _pack(value: Any, is_tried: bool = False) -> bytes | None:
    with contextlib.suppress(Exception):
        packed = pickle.dumps(value)
        if is_tried:
            pickle.loads(packed)
        return packed
    return None


def _unpack(value: bytes | None, error: bytes | None) -> Outcome:
    try:
        return Outcome(value and pickle.loads(value), pickle.loads(error) if error else None)
    except Exception as failure:  # This rank may lack the class.
        return Outcome(error=failure)
