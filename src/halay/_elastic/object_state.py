"""A state of plain Python values, to which each framework's state adds its `Part`s."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from halay._api.calls import Preparing
from halay._elastic import packing
from halay._elastic.packing import Packed, Shared
from halay._elastic.parts import Part, Shapes, key_misfit, shape_misfit
from halay._elastic.state import State
from halay._errors import MismatchError, list_ranks
from halay._request import Kind
from halay._runtime import current
from halay._runtime.process_sets import global_process_set


class Commit(NamedTuple):
    """Nothing in it is ever changed, so another thread may read it. Only `parts` and `shared` are live."""

    values: Mapping[str, Any]
    parts: Mapping[str, Part]
    snapshots: Mapping[str, Any]
    shared: Shared

    def export(self) -> dict[str, Any]:
        """As plain data. The values are packed apart, as they may point at what the parts have yet to build."""
        values = {name: _pack_value(name, value, self.shared) for name, value in self.values.items()}
        return {"values": values, "parts": dict(self.snapshots)}


class ObjectState(State):
    """Each keyword becomes an attribute, which is committed, restored and synced.

    A commit is a deep copy. Restoring and syncing replace the attributes, so read them from the state each time.
    """

    def __init__(
        self, bcast_object: Callable[..., Any] | None = None, get_rank: Callable[[], int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._names: list[str] = []
        self._parts: dict[str, Part] = {}
        # The script's objects that save, restore and sync an attribute by themselves. Only TorchState has any.
        self._handlers: dict[str, Any] = {}
        self._first_shapes: dict[str, tuple[int, ...]] = {}
        self._commit = Commit({}, {}, {}, {})
        self._add(kwargs)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        self._commit = self._capture()

    def restore(self) -> None:
        commit = self._commit
        values = _copy(commit.values, commit.shared, self._thaw)
        for name, part in commit.parts.items():
            part.apply(commit.snapshots[name])
        self._parts = dict(commit.parts)
        self._assign(values)

    def sync(self) -> None:
        session = current.require_member()
        is_root = (self._rank() if self._rank else session.placement.rank) == 0
        with Preparing(Kind.ALLGATHER, "state.sync()", global_process_set):
            commit = self._capture() if is_root else None
            packed = None if commit is None else packing.pack(commit.export())
        if self._bcast_object is None:
            packed = packing.broadcast(packed, 0, "state.sync()")
        else:
            packed = Packed(*self._bcast_object(packed and tuple(packed)))
        with Preparing(Kind.AGREEMENT, "state.sync()", global_process_set):
            exported = {} if is_root else packing.unpack(packed)
            problem = None if is_root else self._misfit(exported)
        problems = session.agree("state.sync()", "", (problem or "").encode())
        if first := next(filter(None, problems), None):
            ranks = list_ranks([rank for rank, text in enumerate(problems) if text == first])
            raise MismatchError(
                f"state.sync(): the state of {ranks} (here) does not fit that of rank 0 (there): {first.decode()}. "
                "Build the same state on every rank."
            )
        if commit is None:
            self._import(exported)
        else:
            self._commit = commit

    def _add(self, values: Mapping[str, Any] | None = None, parts: Mapping[str, Part] | None = None) -> None:
        """For subclasses, after `__init__`: track more attributes and parts, and commit them as they are.

        Give them together if the values may point at the parts. A part's name does not become an attribute.
        """
        values, parts = values or {}, parts or {}
        for name in (*values, *parts):
            if hasattr(ObjectState, name):
                raise ValueError(f'"{name}" is a method of every state. Give the value another name.')
        self._names += [name for name in values if name not in self._names]
        self._parts = {**self._parts, **parts}
        self._assign(values)
        self._first_shapes.update(shape for name, value in values.items() for shape in _shapes_in(name, value))
        old, shared = self._commit, self._shared()
        self._commit = Commit(
            {**old.values, **_copy(values, shared, self._freeze)},
            {**old.parts, **parts},
            {**old.snapshots, **{name: part.capture() for name, part in parts.items()}},
            {**old.shared, **shared},
        )

    def _capture(self) -> Commit:
        self._find_parts()
        shared = self._shared()
        values = _copy({name: getattr(self, name) for name in self._names}, shared, self._freeze)
        return Commit(values, dict(self._parts), {name: part.capture() for name, part in self._parts.items()}, shared)

    def _misfit(self, exported: Mapping[str, Any], first_shapes: Shapes | None = None) -> str | None:
        """A value may grow in training, so only the shapes that two scripts began with tell that they differ."""
        self._find_parts()
        values, snapshots = exported["values"], exported["parts"]
        if problem := key_misfit(dict.fromkeys([*self._names, *self._parts]), {**values, **snapshots}):
            return problem
        for name, part in self._parts.items():
            if name not in snapshots:
                return f'"{name}" is a plain value only there'
            if problem := part.misfit(snapshots[name]):
                return f'in "{name}", {problem}'
        for name in self._names:
            if name not in values:
                return f'"{name}" is a plain value only here'
        there = {name: shape for name, shape in (first_shapes or {}).items() if name in self._first_shapes}
        return shape_misfit({name: self._first_shapes[name] for name in there}, there)

    def _import(self, exported: Mapping[str, Any]) -> None:
        """Make what another process has exported both the live state and the commit."""
        for name, part in self._parts.items():
            part.apply(exported["parts"][name])
        shared = self._shared()
        values = {name: packing.unpack(Packed(*packed), shared) for name, packed in exported["values"].items()}
        self._assign(_copy(values, shared, self._thaw))
        self._commit = Commit(values, dict(self._parts), exported["parts"], shared)

    def _shared(self) -> dict[Hashable, object]:
        found: dict[Hashable, object] = {"state": self}
        found.update(((name, key), item) for name, part in self._parts.items() for key, item in part.shared().items())
        return found

    def _find_parts(self) -> None:
        """A subclass whose parts follow its attributes brings `_parts` up to date here."""

    def _freeze(self, value: Any, memo: dict[int, Any]) -> Any:
        """Copy a value for a commit. `memo` is as in `copy.deepcopy`."""
        return copy.deepcopy(value, memo)

    def _thaw(self, value: Any, memo: dict[int, Any]) -> Any:
        """Copy it back."""
        return copy.deepcopy(value, memo)

    def _assign(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


_IMMUTABLE = (int, float, bool, str, type(None))


def _copy(values: Mapping[str, Any], shared: Shared, copier: Callable[[Any, dict[int, Any]], Any]) -> dict[str, Any]:
    """Each by itself, as they are packed: otherwise rank 0 alone would keep two names for one list."""
    copies, kept = {}, {id(item): item for item in shared.values()}
    for name, value in values.items():
        try:
            is_kept = type(value) in _IMMUTABLE or id(value) in kept
            copies[name] = value if is_kept else copier(value, dict(kept))
        except Exception as error:
            raise _unfit_for_a_state(name, "copied", error) from error
    return copies


def _pack_value(name: str, value: object, shared: Shared) -> tuple[Any, ...]:
    try:
        return tuple(packing.pack(value, shared))
    except Exception as error:
        raise _unfit_for_a_state(name, "pickled", error) from error


def _unfit_for_a_state(name: str, verb: str, error: Exception) -> TypeError:
    return TypeError(f'The state\'s "{name}" cannot be {verb}: {error}. Keep it outside the state.')


def _shapes_in(name: str, value: object) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(shape := getattr(value, "shape", None), tuple):
        yield name, tuple(shape)
    elif type(value) in (dict, list, tuple):
        items: Any = value
        for key, item in items.items() if isinstance(items, dict) else enumerate(items):
            if hasattr(item, "shape"):
                yield from _shapes_in(f"{name}[{key!r}]", item)
