"""One call of a model, the ways in which it might be split, and a way that has been checked."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halay._auto.lockstep import lockstep
from halay._auto.reachable import outer_variables, read_variable
from halay._auto.rows import Share
from halay._auto.torch import exchange, trees
from halay._auto.torch._compat import hooks_of, is_ordinary, own_attributes
from halay._auto.torch.axes import Axis, Obstacle
from halay._auto.torch.rules import Replay, Rule, Site, joint_batch_norm

# For each tensor among the arguments, the dimension that holds the rows, if any does.
Dims = tuple[int | None, ...]

_GUESSES = 10


class Setting(NamedTuple):
    # All that is likely to decide what the model computes, apart from the sizes and values of tensors.
    signature: Hashable
    # Those that the signature has rounded.
    numbers: list[float]


class Call:
    def __init__(
        self, modules: list[nn.Module], forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.modules, self.forward, self.arguments = modules, forward, (args, kwargs)
        self.module, self.name = modules[0], type(modules[0]).__name__
        self.tensors, self.outline = trees.flatten(self.arguments)

    def run_whole(self) -> Any:
        with lockstep.apart():
            return self.forward(*self.arguments[0], **self.arguments[1])

    def with_tensors(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = trees.substitute(self.arguments, self.tensors, tensors)
        return args, kwargs

    @functools.cached_property
    def setting(self) -> Setting:
        """As it was before the model ran."""
        settings: list[Any] = []
        values: list[Any] = []
        for module in self.modules:
            kind = type(module)
            settings += kind, module.training, len(hooks_of(module))
            if not kind.__module__.startswith("torch.nn."):
                values += own_attributes(module)
                values += (read_variable(holder, name) for holder, name in outer_variables(module))
        settings += map(_coarse, values)
        numbers = [value for value in (*values, *self.outline) if isinstance(value, int | float)]
        forms = [
            (each.dtype, each.device, each.requires_grad, is_ordinary(each) and tuple(map(_thinness, each.shape)))
            for each in self.tensors
        ]
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        others = dict.fromkeys(map(_coarse, self.outline))
        return Setting((*settings, *forms, *modes, *others, len(self.tensors)), numbers)

    def guesses(self) -> Iterator[Dims]:
        """The likeliest first: the rows lie along the first or second dimension of the first tensor."""
        shapes = [tuple(each.shape) if is_ordinary(each) else () for each in self.tensors]
        leading = next((shape for shape in shapes if shape), ())
        for dim, count in enumerate(leading[:2]):
            options: list[list[int | None]] = [
                [*sorted((n for n, size in enumerate(shape) if size == count), key=lambda n: n != dim), None]
                for shape in shapes
            ]
            options[shapes.index(leading)] = [dim]
            yield from itertools.islice(itertools.product(*options), _GUESSES)

    def likeliest_rows(self) -> int:
        return next((each.shape[0] for each in self.tensors if is_ordinary(each) and each.dim()), 0)

    def count_rows(self, dims: Dims) -> int | None:
        counts = {tensor.shape[dim] for tensor, dim in zip(self.tensors, dims, strict=True) if dim is not None}
        return counts.pop() if len(counts) == 1 else None


@dataclass
class Plan:
    inputs: Dims
    # For each tensor in the result: its rows, and its order in memory.
    outputs: list[tuple[Axis | None, tuple[int, ...]]] = field(default_factory=list)
    rules: dict[Any, dict[Site, Rule | None]] = field(default_factory=dict)
    draws: bool = False
    numbers: list[float] = field(default_factory=list)
    written_buffers: list[int] = field(default_factory=list)
    is_provisional: bool = False  # Some weight had no effect yet, so the check could not see all.
    gain: float = 1.0  # How many times as long the whole batch takes as a share.

    def take(self, tensors: list[Tensor], share: Share) -> list[Tensor]:
        return [
            tensor if dim is None else exchange.take(tensor, Axis(dim), share)
            for tensor, dim in zip(tensors, self.inputs, strict=True)
        ]

    def run(self, call: Call, parts: list[Tensor], share: Share) -> Any:
        args, kwargs = call.with_tensors(parts)
        with joint_batch_norm():
            # A step number or the like may open another path, which only watching every op can tell.
            is_other = call.setting.numbers != self.numbers
            if self.draws or is_other or any(any(sites.values()) for sites in self.rules.values()):
                return Replay(call.modules, self.rules, share).call(call.forward, args, kwargs)
            return call.forward(*args, **kwargs)

    def check_results(self, results: list[Tensor], share: Share) -> None:
        if len(results) != len(self.outputs) or any(
            len(layout) != result.dim() for result, (_, layout) in zip(results, self.outputs, strict=True)
        ):
            raise Obstacle("its results change their form from call to call")
        for result, (axis, _) in zip(results, self.outputs, strict=True):
            if axis:
                axis.whole_size(result.shape, share)

    def gather(self, results: list[Tensor], share: Share) -> list[Tensor]:
        return [
            result if axis is None else exchange.gather(result, axis, share, layout)
            for result, (axis, layout) in zip(results, self.outputs, strict=True)
        ]


def _thinness(size: int) -> int:
    """A dimension of one broadcasts. So may that of a share with a single row, which `squeeze()` also drops."""
    return (size == 1) + (size < lockstep.size) + (size < 2 * lockstep.size)


def _coarse(value: Any) -> object:
    """A switch counts with its value. A number, which may change in every step, counts with its magnitude."""
    if value is None or isinstance(value, bool | type):
        return value
    if isinstance(value, int):
        return "int", value.bit_length()
    if isinstance(value, float):
        return "float", value == 0
    return value if isinstance(value, str) and len(value) < 32 else type(value)
