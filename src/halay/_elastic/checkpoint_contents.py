"""What of a state goes into a checkpoint: its commit, and whatever the script's own classes save by themselves."""

from collections.abc import Callable
from typing import Any

from halay._elastic import packing
from halay._elastic.object_state import ObjectState
from halay._elastic.packing import Packed
from halay._elastic.parts import key_misfit
from halay._elastic.state import State

_METHODS = ("get_checkpoint", "set_checkpoint")


def check_exportable(state: State) -> None:
    for keeper in _keepers(state).values():
        saver = _own_saver(type(keeper))
        if not all(_is_defined_from(type(keeper), saver, method) for method in _METHODS):
            raise TypeError(
                f"{(saver or type(keeper)).__name__} has its own save() or restore(), so --checkpoint-dir cannot tell "
                "what to write. Give it get_checkpoint(), which returns what save() has kept, and "
                "set_checkpoint(saved), which puts that back for restore()."
            )


def take(state: State) -> Callable[[], Packed]:
    """Hold on to the last commit. The result does the slow part, on any thread and at any later time."""
    own = {}
    for name, keeper in _keepers(state).items():
        outline, blocks = packing.pack(keeper.get_checkpoint())
        own[name] = outline, [block.copy() for block in blocks]  # Its next save() may write into the same arrays.
    if not isinstance(state, ObjectState):
        return lambda: packing.pack({"values": {}, "parts": {}, "shapes": {}, "own": own})
    commit, shapes = state._commit, dict(state._first_shapes)
    return lambda: packing.pack({**commit.export(), "shapes": shapes, "own": own})


def put(state: State, packed: Packed) -> str | None:
    """Load a checkpoint into the state, or say why it does not fit."""
    contents, keepers = packing.unpack(packed), _keepers(state)
    if isinstance(state, ObjectState):
        problem = state._misfit(contents, contents["shapes"])
    else:
        problem = key_misfit({}, contents["values"] | contents["parts"])
    if problem := problem or key_misfit(keepers, contents["own"]):
        return problem
    if isinstance(state, ObjectState):
        state._import(contents)
    for name, keeper in keepers.items():
        keeper.set_checkpoint(packing.unpack(Packed(*contents["own"][name])))
    if keepers:
        state.restore()
    return None


def _keepers(state: State) -> dict[str, Any]:
    """The objects that keep saved copies outside an `ObjectState`'s commit."""
    keepers: dict[str, Any] = dict(state._handlers) if isinstance(state, ObjectState) else {}
    if _own_saver(type(state)) or hasattr(state, _METHODS[0]) or not isinstance(state, ObjectState):
        keepers["get_checkpoint()"] = state
    return keepers


def _own_saver(kind: type) -> type | None:
    """The last of the script's classes to define save() or restore()."""
    own = (base for base in kind.__mro__ if not base.__module__.startswith("halay."))
    return next((base for base in own if vars(base).keys() & {"save", "restore"}), None)


def _is_defined_from(kind: type, saver: type | None, method: str) -> bool:
    """A method of the saver's base classes would not know what the saver keeps."""
    bases = saver.__mro__[1:] if saver else ()
    return any(method in vars(base) for base in kind.__mro__ if base not in bases)
