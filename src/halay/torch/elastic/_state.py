"""TorchState."""

from collections.abc import Mapping
from typing import Any

import torch

from halay._elastic.object_state import ObjectState
from halay._errors import HostsUpdatedInterrupt
from halay._runtime import current
from halay.torch._distribution import distribution_of, retire, unshard
from halay.torch._reducer import Reducer
from halay.torch._wrappers import with_inner
from halay.torch.elastic._handlers import (
    get_handler_registry,
    own_handler_for,
    part_for,
)
from halay.torch.elastic._parts import OptimizerPart, TorchPart
from halay.torch.elastic._snapshots import Memo, freeze, thaw


class TorchState(ObjectState):
    """Each argument becomes an attribute, which is committed to host memory, restored and synced.

    Models, optimizers, samplers, parameters and other objects with a `state_dict` are changed in place, also inside
    lists, tuples and dicts. Any other value is replaced by a copy.
    """

    def __init__(
        self, model: torch.nn.Module | None = None, optimizer: torch.optim.Optimizer | None = None, **kwargs: Any
    ) -> None:
        super().__init__()
        self._registry = list(get_handler_registry())
        # Where the parts were at the first sync. A newcomer has parts there, and nowhere else.
        self._places: set[str] | None = None
        values = {"model": model, "optimizer": optimizer, **kwargs}
        for name, value in list(values.items()):
            if handler := own_handler_for(value, self._registry):
                self._handlers[name] = handler(values.pop(name))
                self._assign({name: self._handlers[name].value})
        self._add(values, self._parts_in(values))

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        elif name in vars(self).get("_parts", ()) and self._commit_number < 0:
            # Horovod commits the new object at once. Once training has begun, that would mix two moments in a commit.
            self._add({name: value}, self._parts_in({name: value}))

    def commit(self) -> None:
        self._even_out_gradients()
        super().commit()

    def check_host_updates(self) -> None:
        try:
            super().check_host_updates()
        except HostsUpdatedInterrupt:
            self._even_out_gradients()
            self._gather_shares()
            raise

    def save(self) -> None:
        commit = self._capture()
        for handler in self._handlers.values():
            handler.save()
        self._commit = commit

    def restore(self) -> None:
        self._find_parts()
        committed = set(map(id, self._commit.shared.values()))
        for part in self._parts.values():
            for optimizer in with_inner(part.live) if isinstance(part, OptimizerPart) else ():
                if id(optimizer) not in committed:
                    retire(optimizer)
        for part in self._commit.parts.values():
            for parameter in part.parameters() if isinstance(part, TorchPart) else ():
                parameter.grad = None  # They belong to the step that failed.
        for handler in self._handlers.values():
            handler.restore()
        super().restore()
        self._assign({name: handler.value for name, handler in self._handlers.items()})

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()
        for name, part in self._parts.items():
            if isinstance(part, TorchPart):
                part.adapt(self._commit.snapshots[name])
        for name, handler in self._handlers.items():
            handler.save()
            self._assign({name: handler.value})
        if self._places is None:
            self._places = set(self._parts)

    def _even_out_gradients(self) -> None:
        """Between the passes of a step each rank has gradients of its own, and a commit must not depend on one rank."""
        self._find_parts()
        reducers = self._reducers()
        for reducer in reducers:
            reducer.raise_delayed_error()  # The gradients are not what the script takes them for.
        if accumulating := [reducer for reducer in reducers if reducer.passes_per_step > 1]:
            flags = bytes(reducer.has_local_passes for reducer in accumulating)
            posts = current.require_member().agree("state.commit()", f"{len(flags)} accumulating optimizers", flags)
            for index, reducer in enumerate(accumulating):
                if any(post and post[index] for post in posts):
                    reducer.even_out()

    def _gather_shares(self) -> None:
        """Before a worker leaves with its share of a sharded optimizer's state."""
        if sharded := [each for each in self._optimizers() if (found := distribution_of(each)) and found.sharding]:
            for optimizer in sharded:
                unshard(optimizer)
            current.require_member().agree("state.commit()", "gathered the optimizers' shares")

    def _reducers(self) -> list[Reducer]:
        return list(dict.fromkeys(each.reducer for each in map(distribution_of, self._optimizers()) if each))

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        """The optimizers, in the same order on every rank."""
        objects = {name: part.live for name, part in self._parts.items() if isinstance(part, OptimizerPart)}
        objects |= {name: handler.value for name, handler in self._handlers.items()}
        optimizers = (objects[name] for name in sorted(objects) if isinstance(objects[name], torch.optim.Optimizer))
        return [each for optimizer in optimizers for each in with_inner(optimizer)]

    def _find_parts(self) -> None:
        self._parts = dict(self._parts_in({name: getattr(self, name) for name in self._names}))

    def _parts_in(self, values: Mapping[str, Any]) -> dict[str, TorchPart]:
        parts = {}
        for place, value in values.items():
            if part := part_for(value, self._registry):
                # What training adds later, such as a copy of the best model, travels whole. An optimizer cannot.
                if self._places is None or place in self._places or isinstance(part, OptimizerPart):
                    parts[place] = part
            elif type(value) in (list, tuple, dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                parts |= self._parts_in({f"{place}[{key!r}]": item for key, item in items if type(item) not in _PLAIN})
        return parts

    def _freeze(self, value: Any, memo: Memo) -> Any:
        return freeze(value, memo)

    def _thaw(self, value: Any, memo: Memo) -> Any:
        return thaw(value, memo)

    def _assign(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


_PLAIN = (int, float, str)
