"""Horovod's handlers, by which a script tells TorchState how to treat objects of a class."""

from collections.abc import Iterable
from typing import Any

import torch

from halay._elastic.object_state import ObjectState
from halay.torch.elastic._parts import (
    ModelPart,
    OptimizerPart,
    ParameterPart,
    SamplerPart,
    StateDictPart,
    TorchPart,
)
from halay.torch.elastic._sampler import ElasticSampler


class StateHandler:
    """Saves, restores and syncs `value` in place. A subclass defines those three methods."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define save().")

    def restore(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define restore().")

    def sync(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define sync().")

    def set_value(self, value: Any) -> None:
        """The state's attribute has been given another object."""
        self.value = value
        self.save()


class _PartHandler(StateHandler):
    """For scripts to derive from. TorchState itself uses the bare part, which is then in its one commit."""

    _part: type[TorchPart]

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._state = ObjectState()
        self._state._add(parts={"value": self._part(value)})

    def save(self) -> None:
        self._state._add(parts={"value": self._part(self.value)})

    def restore(self) -> None:
        self._state.restore()

    def sync(self) -> None:
        self._state.sync()
        self._part(self.value).adapt(self._state._commit.snapshots["value"])

    def get_checkpoint(self) -> Any:
        return self._state._commit.export()

    def set_checkpoint(self, saved: Any) -> None:
        if problem := self._state._misfit(saved):
            raise ValueError(problem)
        self._state._import(saved)


class ModelStateHandler(_PartHandler):
    _part = ModelPart


class OptimizerStateHandler(_PartHandler):
    _part = OptimizerPart


class SamplerStateHandler(_PartHandler):
    _part = SamplerPart


Registry = list[tuple[type, type[StateHandler]]]

_PARTS: dict[type[StateHandler], type[TorchPart]] = {
    handler: handler._part for handler in (ModelStateHandler, OptimizerStateHandler, SamplerStateHandler)
}
_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> Registry:
    """Pairs of a class and its handler. A value gets the first that fits."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """It applies to the states that are made from now on."""
    global _registry
    _registry = registry if isinstance(registry, list) else list(registry)


def own_handler_for(value: object, registry: Registry) -> type[StateHandler] | None:
    """The script's own handler, if it has registered one."""
    handler = _look_up(value, registry)
    return None if handler in _PARTS else handler


def part_for(value: object, registry: Registry) -> TorchPart | None:
    if (handler := _look_up(value, registry)) and handler in _PARTS:
        return _PARTS[handler](value)
    if isinstance(value, torch.Tensor):
        is_trained = isinstance(value, torch.nn.Parameter) or (value.requires_grad and value.is_leaf)
        return ParameterPart(value) if is_trained else None
    has_methods = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return StateDictPart(value) if has_methods else None


def _look_up(value: object, registry: Registry) -> type[StateHandler] | None:
    return next((handler for kind, handler in registry if isinstance(value, kind)), None)
