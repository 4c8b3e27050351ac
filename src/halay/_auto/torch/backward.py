"""Averages the gradients before `backward()` or `autograd.grad()` returns, so that clipping sees the true ones."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

import halay.torch as hvd
from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.torch import divergence, exchange, fingerprints, graph
from halay._auto.torch._compat import gradient_hooks, has_gradient_hooks, is_being_transformed
from halay._auto.torch.policy import policy
from halay.torch._compat import runs_eagerly

# A backward pass takes about twice as long as its forward. More than this many times is work that was not split.
_BACKWARD_TO_FORWARD = 3

# The ranks' graphs may differ in ops that a size decides on, so the order of a walk would not do.
_numbers = WeakIdKeyDictionary()
_counter = itertools.count()
_gain, _forward_seconds = 1.0, 0.0
# With --split-data: what this rank's loss counts for, where the mean over the ranks is 1. None for the same batch.
weigh: Callable[[], float | None] = lambda: None  # noqa: E731


def install() -> None:
    torch.autograd.backward = _averaging(torch.autograd.backward, "grad_tensors", _average_leaves)
    torch.autograd.grad = _averaging(torch.autograd.grad, "grad_outputs", _average_results)


def register(module: nn.Module) -> None:
    """Its gradients are averaged from now on, even after an unsplit call: a GPU's differ in the last bits."""
    for parameter in module.parameters():
        if parameter not in _numbers:
            _numbers[parameter] = next(_counter)


def expect(gain: float, forward_seconds: float) -> None:
    """For the report."""
    global _gain, _forward_seconds
    if torch.is_grad_enabled() and forward_seconds:
        _gain += (gain - _gain) * forward_seconds / (_forward_seconds + forward_seconds)
        _forward_seconds += forward_seconds


def _averaging(plain: Callable[..., Any], seeds_name: str, finish: Callable[..., Any]) -> Any:
    signature = inspect.signature(plain)
    roots_name = next(iter(signature.parameters))

    @functools.wraps(plain)
    def averaging(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not lockstep.can_meet or is_being_transformed():
            return plain(*args, **kwargs)
        return run(signature.bind(*args, **kwargs).arguments)

    @runs_eagerly
    def run(given: dict[str, Any]) -> Any:
        global _forward_seconds
        roots = given[roots_name] = _as_tuple(given[roots_name])
        seeds = _as_tuple(given.get(seeds_name)) or (None,) * len(roots)
        with ledger.checking():
            nodes = graph.nodes(roots)
            leaves = [leaf for leaf in graph.leaves(nodes) if not policy.is_sharded(leaf)]
            leaves.sort(key=lambda leaf: _numbers.get(leaf, math.inf))
        weight = weigh() if leaves and leaves[0] in _numbers else None
        is_shared = (leaves and leaves[0] in _numbers) or any(map(exchange.crosses_ranks, nodes))
        if weight is not None:  # Any other leaf, such as an input, is this rank's own.
            leaves = [leaf for leaf in leaves if leaf in _numbers or isinstance(leaf, nn.Parameter)]
        del nodes
        if not is_shared or not _meet([*roots, *seeds] if weight is None else [], leaves):
            return plain(**given)
        if weight is None and divergence.is_parting():
            weight = float(lockstep.size * lockstep.is_leader)
        elif weight is not None and finish is _average_results:
            return plain(**given)
        if weight not in (None, 1.0):
            given[seeds_name] = [_weighted(root, seed, weight) for root, seed in zip(roots, seeds, strict=True)]
        limit, _forward_seconds = _BACKWARD_TO_FORWARD * _forward_seconds, 0.0
        # A GPU's nodes would run on another thread, which cannot meet, and in no fixed order with the CPU's.
        with torch.autograd.set_multithreading_enabled(False):
            result = finish(lambda: _timed(plain, given, limit), leaves)
        return result

    return averaging


def _timed(plain: Callable[..., Any], given: dict[str, Any], limit: float) -> Any:
    with ledger.sharing(_gain, limit):
        return plain(**given)


def _meet(losses: Sequence[Any], leaves: list[Tensor]) -> bool:
    """The loss shows whether the labels, and all else after the model call, are the same on every rank."""
    with ledger.checking():
        note = [fingerprints.of_tensor(each) for each in losses if isinstance(each, Tensor)]
    notes = lockstep.meet(f"backward() for {len(leaves)} tensors of {sum(map(Tensor.numel, leaves))} numbers", note)
    if notes is not None and not divergence.is_parting() and (stray := fingerprints.first_stray(notes)) is not None:
        divergence.part(f"rank {stray} has another loss than rank 0")
    return not lockstep.is_alone


def _average_leaves(run: Callable[[], None], leaves: list[Tensor]) -> None:
    """What has accumulated before is the same on every rank, so averaging leaves it as it is."""
    with contextlib.ExitStack() as hooks:
        unhooked = []
        for leaf in leaves:
            hooks.enter_context(_averaged_first(leaf)) if has_gradient_hooks(leaf) else unhooked.append(leaf)
        run()
    with torch.no_grad():
        graded = [leaf for leaf in unhooked if leaf.grad is not None]
        is_plain = [not leaf.grad.is_sparse and not leaf.grad.requires_grad for leaf in graded]  # type: ignore[union-attr]
        if any(is_plain):
            hvd.grouped_allreduce_([leaf.grad for leaf in itertools.compress(graded, is_plain)])  # type: ignore[misc]
    for leaf, is_done in zip(graded, is_plain, strict=True):
        if not is_done:
            leaf.grad = _average(leaf.grad)


def _average_results(run: Callable[[], Any], leaves: list[Tensor]) -> Any:
    results = run()
    if isinstance(results, dict):
        return dict(zip(results, map(_average, results.values()), strict=True))
    return tuple(map(_average, results))


def _average(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or policy.is_sharded(gradient):
        return gradient
    if gradient.is_sparse:
        return hvd.synchronize(hvd.sparse_allreduce_async(gradient, None, hvd.Average))
    return hvd.allreduce(gradient)


@contextlib.contextmanager
def _averaged_first(leaf: Tensor) -> Iterator[None]:
    """The script's own hooks, which may clip the gradient or even step, must get the true one."""
    handle = leaf.register_hook(_average)
    hooks = gradient_hooks(leaf)
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
    try:
        yield
    finally:
        handle.remove()


def _weighted(root: Any, seed: Tensor | None, weight: float) -> Tensor | None:
    if seed is None and root.numel() != 1:
        return None  # torch raises its own error.
    return (torch.ones_like(root) if seed is None else seed) * weight


def _as_tuple(value: Any) -> tuple[Any, ...]:
    is_one = isinstance(value, Tensor | torch.autograd.graph.GradientEdge)
    return () if value is None else (value,) if is_one else tuple(value)
