"""Watches a model's ops on the whole batch and on a share. Shapes tell which op combines rows, however slightly."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halay._auto.rows import Share
from halay._auto.torch import axes
from halay._auto.torch._compat import StorageWeakRef, arguments, is_ordinary, op_name, unobserved
from halay._auto.torch.axes import Axis, Obstacle
from halay._auto.torch.memory import Generators
from halay._auto.torch.rules import RESHAPERS, Combine, Draw, Region, Rule, Site, can_draw_for_all

_NOT_RUN: Any = object()
_READ_ONLY_SHAPES = ("new_", "is_same_size", "sym_")
# These keep the shape, but move values along a dimension.
_ALONG = frozenset({"softmax", "log_softmax", "cumsum", "cumprod", "cummax", "cummin", "sort", "flip", "roll"})


class Coupling(Obstacle):
    """It stands whichever of the other arguments are split."""


class Step(NamedTuple):
    inputs: list[tuple[int, ...]]
    outputs: list[tuple[int, ...]]
    layout: tuple[int, ...]
    draws: bool


Trace = dict[tuple[Site, int], Step]


class _Watcher(Region):
    """Keeps the old values of whatever existed before and is written to."""

    def __init__(self, modules: list[nn.Module], buffers: list[Tensor]) -> None:
        super().__init__(modules)
        self._visits: collections.Counter[Site] = collections.Counter()
        self._writable = {StorageWeakRef(buffer.untyped_storage()) for buffer in buffers}
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._methods: set[str] = set()
        self._is_stepping = False

    def undo(self) -> str:
        """Returns an obstacle, if there is one."""
        for tensor, old in reversed(self._overwritten):
            tensor.data.copy_(old)
        for generator, state in reversed(self._generators):
            generator.set_state(state)
        obstacles = {
            "it uses activation checkpointing": self.is_recomputed,
            "it changes an argument or a weight in place": self._overwritten,
            "it draws from a generator of its own": self._generators,
            "it takes values out of PyTorch, with tolist() or numpy()": self._methods & {"tolist", "numpy"},
            "it puts a hook on a gradient": "register_hook" in self._methods,
        }
        return next((text for text, is_there in obstacles.items() if is_there), "")

    def call(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._noticing("tolist"), self._noticing("numpy"), self._noticing("register_hook"):
            return super().call(forward, args, kwargs)

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site = self.site(op)
        self._visits[site] += 1
        inputs = _tensors((*args, *kwargs.values()))
        for _, value, is_written in arguments(op, args, kwargs):
            if isinstance(value, torch.Generator):
                self._generators.append((value, value.get_state()))
            for tensor in _tensors([value]) if is_written and torch.Tag.inplace_view not in op.tags else ():
                if is_ordinary(tensor) and _storage(tensor) not in self._writable:
                    self._overwritten.append((tensor, tensor.clone()))
        self._is_stepping = True
        result = self.step(op, args, kwargs, (site, self._visits[site]))
        self._is_stepping = False
        old = {_storage(tensor) for tensor in inputs if is_ordinary(tensor) and op_name(op) != "lift_fresh"}
        self._writable |= {_storage(tensor) for tensor in _tensors([result]) if is_ordinary(tensor)} - old
        return result

    def step(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], key: tuple[Site, int]) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def _noticing(self, name: str) -> Iterator[None]:
        """These methods involve no op."""
        method, is_inherited = getattr(Tensor, name), name not in vars(Tensor)

        def notice(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._methods.update([] if self._is_stepping else [name])
            with unobserved():
                return method(tensor, *args, **kwargs)

        setattr(Tensor, name, notice)
        try:
            yield
        finally:
            delattr(Tensor, name) if is_inherited else setattr(Tensor, name, method)


class WholeWatcher(_Watcher):
    def __init__(self, modules: list[nn.Module], buffers: list[Tensor]) -> None:
        super().__init__(modules, buffers)
        self.trace: Trace = {}

    def step(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], key: tuple[Site, int]) -> Any:
        inputs = _shapes((*args, *kwargs.values()))
        before = Generators() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **kwargs)
        draws = before is not None and before.digest != Generators().digest
        layout = axes.layout_of(_tensors([result])[0]) if draws else ()
        self.trace[key] = Step(inputs, _shapes([result]), layout, draws)
        return result


class ShareWatcher(_Watcher):
    """Finds the rules, and applies them as it goes."""

    def __init__(
        self, modules: list[nn.Module], buffers: list[Tensor], trace: Trace, share: Share, is_inner: bool
    ) -> None:
        super().__init__(modules, buffers)
        self._trace, self._share, self._is_inner = trace, share, is_inner
        self._rules: dict[Any, dict[Site, Rule | None]] = collections.defaultdict(dict)
        self._has_common_draws = False
        self.draws = self.has_merged_rows = False
        self.row_storages: list[StorageWeakRef] = []

    def rules(self) -> dict[Any, dict[Site, Rule | None]]:
        """For every op that was seen. It has no sites if it needs no attention anywhere."""
        return {
            op: sites if torch.Tag.nondeterministic_seeded in op.tags or any(sites.values()) else {}
            for op, sites in self._rules.items()
        }

    def adopt(self, result: Tensor) -> None:
        """A tensor with rows that was made out of sight."""
        self._writable.add(_storage(result))
        self.row_storages.append(_storage(result))

    def step(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], key: tuple[Site, int]) -> Any:
        # An op that the whole batch didn't need is left to the comparison of the values.
        whole, name = self._trace.get(key), op_name(op)
        if name in RESHAPERS:
            result = op(*args, **kwargs)
            if whole is not None and name == "clone" and whole.outputs != _shapes([result]):
                self.row_storages.append(_storage(result))
            return result
        inputs = _tensors((*args, *kwargs.values()))
        rule: Rule | None = None
        found: list[Axis | None] = []
        if whole is not None and len(whole.inputs) != len(inputs):
            raise Obstacle("it loops over the rows")
        if whole is not None:
            found = [
                self._find(a, b, f"an operand of {name}") for a, b in zip(whole.inputs, _shapes(inputs), strict=True)
            ]
            _refuse_mixing(op, args, kwargs, inputs, found)
        if name == "_local_scalar_dense" and self._has_common_draws:
            raise Obstacle("it decides at random what to compute")
        result = _NOT_RUN
        if whole is not None and whole.draws:
            rule = self._draw(op, args, kwargs, whole, found)
        elif whole is not None and any(found) and not name.startswith(_READ_ONLY_SHAPES):
            is_in_place = any(is_written for _, _, is_written in arguments(op, args, kwargs))
            if whole.outputs and (not is_in_place or torch.Tag.inplace_view in op.tags):
                result = op(*args, **kwargs)
            if not whole.outputs or whole.outputs == _shapes(args[:1] if result is _NOT_RUN else [result]):
                rule = _combine(name, inputs, found)
        if self._rules[op].setdefault(key[0], rule) != rule:
            raise Obstacle(f"one line calls {name} on tensors that have their rows in different places")
        if rule:
            result = rule.run(op, args, kwargs, self._share)
        elif result is _NOT_RUN:
            result = op(*args, **kwargs)
        if whole is not None:
            self._note_results(name, whole, _tensors([result]))
        return result

    def _find(self, whole: tuple[int, ...], part: tuple[int, ...], what: str) -> Axis | None:
        return axes.find(whole, part, self._share, self._is_inner, what)

    def _draw(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], whole: Step, found: list[Axis | None]
    ) -> Draw | None:
        self.draws = True
        given = {formal: value for formal, value, _ in arguments(op, args, kwargs)}
        shape = (given["n"],) if "n" in given else given.get("size")
        axis = next(filter(None, found), None) if shape is None else self._find(whole.outputs[0], shape, "a draw")
        if axis is None:
            self._has_common_draws = True
            return None
        if not can_draw_for_all(op):
            raise Obstacle(f"{op_name(op)} cannot draw the whole batch's random numbers for a share of the rows")
        self.has_merged_rows |= whole.outputs[0][axis.dim] != self._share.rows
        return Draw(tuple(found), axis, whole.layout)

    def _note_results(self, name: str, whole: Step, results: list[Tensor]) -> None:
        if len(results) != len(whole.outputs):
            raise Obstacle("it loops over the rows")
        for shape, result in zip(whole.outputs, results, strict=True):
            # A kernel's scratch space has any size.
            is_scratch = result is not results[0] and result.dtype is torch.uint8
            if is_ordinary(result) and not is_scratch and self._find(shape, result.shape, f"the result of {name}"):
                self.row_storages.append(_storage(result))


def _combine(name: str, inputs: list[Tensor], found: list[Axis | None]) -> Combine:
    has_gradient = torch.is_grad_enabled() and name not in ("argmax", "argmin", "all", "any", "equal")
    if has_gradient and any(tensor.requires_grad for tensor in inputs):
        raise Coupling(f"it combines the rows, with {name}")
    return Combine(tuple(found))


def _refuse_mixing(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor], found: list[Axis | None]
) -> None:
    name = op_name(op)
    if not any(found):
        return
    is_masked = name != "index" or any(tensor.dtype in (torch.bool, torch.uint8) for tensor in inputs[1:])
    if (torch.Tag.dynamic_output_shape in op.tags and is_masked) or name == "_pack_padded_sequence":
        raise Obstacle(f"the shape that {name} gives depends on the values of all rows")
    if name.strip("_") in _ALONG and found[0]:
        given = {formal: value for formal, value, _ in arguments(op, args, kwargs)}
        dims = given.get("dims", [given.get("dim", -1)])
        if any(dim % inputs[0].dim() == found[0].dim for dim in dims):
            raise Coupling(f"it combines the rows, with {name.strip('_')}")


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        found += [value] if isinstance(value, Tensor) else _tensors(value) if isinstance(value, list | tuple) else []
    return found


def _shapes(values: Iterable[Any]) -> list[tuple[int, ...]]:
    return [() if tensor.is_nested else tuple(tensor.shape) for tensor in _tensors(values)]


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
