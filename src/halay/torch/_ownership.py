"""Which reducer has which parameter.

Each parameter is reduced once, by the newest reducer that was given it. It keeps that reducer alive, so what happens
in backward() never depends on when a rank collects an old optimizer.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from halay.torch._compat import hookable, keep_alive

if TYPE_CHECKING:
    from halay.torch._reducer import Reducer

_owners: "weakref.WeakValueDictionary[int, Reducer]" = weakref.WeakValueDictionary()


def owner_of(parameter: Tensor) -> "Reducer | None":
    return _owners.get(id(parameter))


def all_owners() -> "set[Reducer]":
    return set(_owners.values())


class Owned:
    """The parameters of one reducer."""

    def __init__(self) -> None:
        self.by_name: dict[str, Tensor] = {}
        self.name_by_id: dict[int, str] = {}
        # Those that have a shape, which a lazy module's lack until its first call. Sorted by name, as ranks may list
        # them in different orders.
        self.names: tuple[str, ...] = ()
        self.parameters: list[Tensor] = []
        self._hooks: dict[int, RemovableHandle] = {}

    def take(self, parameters: Mapping[str, Tensor], owner: "Reducer", on_gradient: Callable[[Tensor], None]) -> None:
        """Other owners must have dropped them. `on_gradient` must not hold `owner`, or neither is ever collected."""
        for parameter in parameters.values():
            if id(parameter) not in self._hooks:
                with hookable(parameter):
                    self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(on_gradient)
                    keep_alive(parameter, owner)
                _owners[id(parameter)] = owner
        self._list(parameters)

    def drop(self, ids: set[int]) -> None:
        for parameter in self.by_name.values():
            if id(parameter) in ids:
                self._hooks.pop(id(parameter)).remove()
                del _owners[id(parameter)]
                with hookable(parameter):
                    keep_alive(parameter, None)
        self._list({name: parameter for name, parameter in self.by_name.items() if id(parameter) not in ids})

    def notice_shapes(self) -> list[Tensor]:
        """`parameters`, with those that have been given a shape by now."""
        if len(self.parameters) < len(self.by_name):
            self._list(self.by_name)
        return self.parameters

    def _list(self, parameters: Mapping[str, Tensor]) -> None:
        self.by_name = dict(parameters)
        self.name_by_id = {id(parameter): name for name, parameter in parameters.items()}
        self.names = tuple(sorted(name for name, parameter in parameters.items() if not is_lazy(parameter)))
        self.parameters = [parameters[name] for name in self.names]
