"""The ops that cannot simply run on a share of the rows, and what runs in their place."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor

from halay._auto.rows import Share
from halay._auto.torch import axes, exchange, trees
from halay._auto.torch._compat import Mode, arguments, called_module, op_name, unobserved
from halay._auto.torch.axes import Axis, Obstacle
from halay.torch._compat import runs_eagerly
from halay.torch._sync_batch_norm import batch_norm

# The op, and the modules and lines of code that led to it.
Site = tuple[str, int]

# These take nothing from their first argument but its shape.
_FILLERS = frozenset({"bernoulli_", "normal_", "uniform_", "exponential_", "random_", "cauchy_", "log_normal_"})
# These draw as much for any values, and draw nothing more in their backward.
_SAMPLERS = frozenset({"bernoulli", "normal", "multinomial", "native_dropout", "dropout", "feature_dropout"})
# These only rearrange, and a tensor's sizes and strides decide which of them a line of code comes down to.
RESHAPERS = frozenset(
    "view _unsafe_view reshape _reshape_alias clone detach alias expand t transpose permute squeeze unsqueeze".split()  # noqa: SIM905
)


class Draw(NamedTuple):
    """Draws for the whole batch, as the plain script does, and keeps the own rows."""

    inputs: tuple[Axis | None, ...]
    output: Axis
    layout: tuple[int, ...]

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], share: Share) -> Any:
        name, found = op_name(op), iter(self.inputs)
        is_unread = name in _FILLERS or name.endswith("_like")

        def widen(index: int, formal: str, value: Any) -> Any:
            if formal == "size":
                return self.output.whole_shape(value, share)
            if not isinstance(value, Tensor) or (axis := next(found)) is None:
                return value
            layout = self.layout if len(self.layout) == value.dim() else range(value.dim())
            whole = axes.allocate(value, axis.whole_shape(value.shape, share), layout)
            if index or not is_unread:  # Any valid values will do for the other rows.
                rows, own = axis.expose(whole, share.rows), axis.expose(value, share.own)
                rows.copy_(own[:1].expand_as(rows)).narrow(0, share.start, share.own).copy_(own)
            return whole

        given = [(formal, widen(n, formal, value)) for n, (formal, value, _) in enumerate(arguments(op, args, kwargs))]
        result = op(*(value for _, value in given[: len(args)]), **dict(given[len(args) :]))
        if name.endswith("_"):
            return args[0].copy_(self.output.take(result, share))
        if isinstance(result, Tensor):
            return self.output.take(result, share).clone()
        return tuple(self.output.take(each, share).clone() for each in result)


class Combine(NamedTuple):
    """Gathers the operands of an op such as `mask.all()`, which has one result for all rows and no gradient."""

    inputs: tuple[Axis | None, ...]

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], share: Share) -> Any:
        found = iter(self.inputs)

        def gather(tensor: Tensor) -> Tensor:
            return tensor if (axis := next(found)) is None else exchange.gather(tensor.detach(), axis, share)

        args, kwargs = trees.replace((args, kwargs), gather)
        return op(*args, **kwargs)


Rule = Draw | Combine


def can_draw_for_all(op: Any) -> bool:
    name = op_name(op)
    return name in _FILLERS | _SAMPLERS or name.removesuffix("_like") in ("rand", "randn", "randint")


class Region(Mode):
    """The ops of one call of a model."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        super().__init__()
        self._numbers = {id(module): number for number, module in enumerate(modules)}
        self.is_recomputed = False

    def site(self, op: Any) -> Site:
        """It is the same on every rank, since they share the seed of Python's hashes."""
        steps: list[object] = []
        frame: Any = sys._getframe(1)
        while frame.f_code is not Region.call.__code__:
            code = frame.f_code
            if code.co_filename == torch.utils.checkpoint.__file__:
                self.is_recomputed = True
            elif (module := called_module(frame)) is not None:
                steps.append(self._numbers.get(id(module), -1))
            elif not frame.f_globals.get("__name__", "").startswith("halay."):
                steps.append((code.co_qualname, frame.f_lineno or 0))
            frame = frame.f_back
        return str(op), hash(tuple(steps))

    def call(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self:
            return forward(*args, **kwargs)


class Replay(Region):
    """Applies the rules that a check has found."""

    def __init__(self, modules: list[torch.nn.Module], rules: dict[Any, dict[Site, Rule | None]], share: Share) -> None:
        super().__init__(modules)
        self._rules, self._share = rules, share

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sites = self._rules.get(op)
        if (sites is None and op_name(op) not in RESHAPERS) or (sites and (site := self.site(op)) not in sites):
            raise Obstacle("it keeps taking paths that no check has seen")
        if sites and (rule := sites[site]):
            return rule.run(op, args, kwargs, self._share)
        return op(*args, **kwargs)


@contextlib.contextmanager
def joint_batch_norm(on_result: Callable[[Tensor], None] = lambda result: None) -> Iterator[None]:
    """Only for the time of a call, since TorchScript could not compile the replacement."""
    _joint.on_result, torch.nn.functional.batch_norm = on_result, _batch_norm
    try:
        yield
    finally:
        torch.nn.functional.batch_norm = _plain_batch_norm
        del _joint.on_result


_joint = threading.local()
_plain_batch_norm = torch.nn.functional.batch_norm


@runs_eagerly
def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training or not hasattr(_joint, "on_result"):
        return _plain_batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    with unobserved():
        result = batch_norm(input, running_mean, running_var, weight, bias, momentum, eps)
        _joint.on_result(result)
        return result
