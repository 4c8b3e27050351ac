"""What a framework adds to an `ObjectState`: objects that keep their identity while their contents change."""

from collections.abc import Hashable, Mapping
from typing import Any

Shapes = Mapping[str, tuple[int, ...]]


class Part:
    """A model, an optimizer or some variables. No method may call a collective.

    A snapshot is what is committed, sent to other ranks and written to checkpoints. So it is made of dicts, lists,
    tuples, numbers, strings and NumPy arrays, shares no memory with anything live, and is never changed.
    """

    def capture(self) -> Any:
        """A new snapshot."""
        raise NotImplementedError

    def apply(self, snapshot: Any) -> None:
        """Copy a snapshot into the live object. It may be another process's, which has built more variables."""
        raise NotImplementedError

    def misfit(self, snapshot: Any) -> str | None:
        """Why another process's snapshot cannot be applied, such as `shape_misfit` says. It changes no value."""
        raise NotImplementedError

    def shared(self) -> Mapping[Hashable, object]:
        """Live objects, such as the model itself, that the state's plain values may point at without copying them.

        The keys are strings, numbers or tuples of them, and are the same in every process.
        """
        return {}


def shape_misfit(here: Shapes, there: Shapes) -> str | None:
    """Compares the shapes of the live arrays with those of a snapshot's, by name."""
    if problem := key_misfit(here, there):
        return problem
    for name, shape in here.items():
        if tuple(shape) != tuple(there[name]):
            return f'"{name}" has shape {tuple(shape)} here, and {tuple(there[name])} there'
    return None


def key_misfit(here: Mapping[str, object], there: Mapping[str, object]) -> str | None:
    sides = (("here", [key for key in here if key not in there]), ("there", [key for key in there if key not in here]))
    found = [
        f"{', '.join(map(repr, keys[:5]))}{' and more' * (len(keys) > 5)} only {side}" for side, keys in sides if keys
    ]
    return f"it has {', and '.join(found)}" if found else None
