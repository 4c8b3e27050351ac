"""Averages the gradients before `backward()` or `autograd.grad()` returns, so that clipping sees the true ones."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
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


class Losses:
    """How the ranks' losses relate. Here every rank has the whole batch's."""

    def choose(self, leaves: list[Tensor]) -> list[Tensor]:
        """Those whose gradients are averaged."""
        return leaves

    def evidence(self, losses: Sequence[Any], leaves: list[Tensor]) -> list[fingerprints.Fingerprint]:
        """What must be the same on every rank. The loss shows whether the labels are, and all else after the model."""
        return [fingerprints.of_tensor(each) for each in losses if isinstance(each, Tensor)]

    def part(self, stray: int) -> None:
        """That rank's evidence is not rank 0's."""
        divergence.part(f"rank {stray} has another loss than rank 0")

    def weight(self, accumulates: bool) -> float:
        """What this rank's loss counts for, where the mean over the ranks is 1. Only `backward()` accumulates."""
        return lockstep.size * lockstep.is_leader if divergence.is_parting() else 1.0

    def result(self, source: Any, gradient: Tensor | None) -> Tensor | None:
        """What `autograd.grad()` returns for it."""
        return average(gradient)


def install(losses: Losses) -> None:
    torch.autograd.backward = _averaging(torch.autograd.backward, "grad_tensors", losses, accumulates=True)
    torch.autograd.grad = _averaging(torch.autograd.grad, "grad_outputs", losses, accumulates=False)


def register(weights: Iterable[Tensor]) -> bool:
    """Their gradients are averaged from now on, even after an unsplit call: a GPU's differ in the last bits.

    Returns whether any is new.
    """
    new = [weight for weight in weights if weight not in _numbers]
    for weight in new:
        _numbers[weight] = next(_counter)
    return bool(new)


def is_registered(tensor: Tensor) -> bool:
    return tensor in _numbers


def expect(gain: float, forward_seconds: float) -> None:
    """For the report."""
    global _gain, _forward_seconds
    if torch.is_grad_enabled() and forward_seconds:
        _gain += (gain - _gain) * forward_seconds / (_forward_seconds + forward_seconds)
        _forward_seconds += forward_seconds


def _averaging(plain: Callable[..., Any], seeds_name: str, losses: Losses, accumulates: bool) -> Any:
    signature = inspect.signature(plain)
    roots_name = next(iter(signature.parameters))

    @runs_eagerly  # A compiled step may end a graph that a split call began.
    @functools.wraps(plain)
    def averaging(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not lockstep.can_meet or is_being_transformed():
            return plain(*args, **kwargs)
        return run(signature.bind(*args, **kwargs).arguments)

    def run(given: dict[str, Any]) -> Any:
        global _forward_seconds
        roots = given[roots_name] = _as_tuple(given[roots_name])
        seeds = _as_tuple(given.get(seeds_name)) or (None,) * len(roots)
        if not isinstance(given.get("inputs"), dict | None):  # It may be a generator.
            given["inputs"] = _as_tuple(given["inputs"])
        if given.pop("is_grads_batched", False):  # vmap cannot see through a collective.
            each = [run({**given, seeds_name: row, "retain_graph": True}) for row in zip(*seeds, strict=True)]
            return tuple(None if rows[0] is None else torch.stack(rows) for rows in zip(*each, strict=True))
        if (leaves := _shared_leaves(losses, roots)) is None or not _meet(losses, [*roots, *seeds], leaves):
            return plain(**given)
        limit, _forward_seconds = _BACKWARD_TO_FORWARD * _forward_seconds, 0.0
        if (weight := losses.weight(accumulates)) != 1:
            given[seeds_name] = [_weighted(root, seed, weight) for root, seed in zip(roots, seeds, strict=True)]

        def differentiate() -> Any:
            with ledger.sharing(_gain, limit):
                return plain(**given)

        # A GPU's nodes would run on another thread, which cannot meet, and in no fixed order with the CPU's.
        with torch.autograd.set_multithreading_enabled(False):
            if accumulates:
                return _average_leaves(differentiate, leaves)
            return _average_results(losses, differentiate(), given["inputs"])

    return averaging


def _shared_leaves(losses: Losses, roots: Sequence[Any]) -> list[Tensor] | None:
    """Those to average, in the same order on every rank. None if the graph has nothing to do with other ranks."""
    with ledger.checking():
        nodes = graph.nodes(roots)
        leaves = [leaf for leaf in graph.leaves(nodes) if not policy.is_sharded(leaf)]
    leaves = sorted(losses.choose(leaves), key=lambda leaf: _numbers.get(leaf, math.inf))
    is_shared = (leaves and leaves[0] in _numbers) or any(map(exchange.crosses_ranks, nodes))
    return leaves if is_shared and not lockstep.is_alone else None


def _meet(losses: Losses, roots: Sequence[Any], leaves: list[Tensor]) -> bool:
    """Whether the ranks are still together."""
    with ledger.checking():
        note = losses.evidence(roots, leaves)
    notes = lockstep.meet(f"backward() for {len(leaves)} tensors of {sum(map(Tensor.numel, leaves))} numbers", note)
    if notes is not None and not divergence.is_parting() and (stray := fingerprints.first_stray(notes)) is not None:
        losses.part(stray)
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
            leaf.grad = average(leaf.grad)


def _average_results(losses: Losses, results: Any, inputs: Any) -> Any:
    if isinstance(results, dict):
        return {name: losses.result(inputs[name], gradient) for name, gradient in results.items()}
    return tuple(map(losses.result, _as_tuple(inputs), results))


def average(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or policy.is_sharded(gradient):
        return gradient
    if gradient.is_sparse:
        return hvd.synchronize(hvd.sparse_allreduce_async(gradient, None, hvd.Average))
    return hvd.allreduce(gradient)


@contextlib.contextmanager
def _averaged_first(leaf: Tensor) -> Iterator[None]:
    """The script's own hooks, which may clip the gradient or even step, must get the true one."""
    handle = leaf.register_hook(average)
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
