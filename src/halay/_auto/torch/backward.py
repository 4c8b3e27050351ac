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
from halay._auto.torch import divergence, exchange, fingerprints, graph, loaders
from halay._auto.torch._compat import gradient_hooks, has_gradient_hooks, is_being_transformed
from halay._auto.torch.policy import policy
from halay.torch._compat import runs_eagerly

# A backward pass takes about twice as long as its forward. More than this many times is work that was not split.
_BACKWARD_TO_FORWARD = 3

# The ranks' graphs may differ in ops that a size decides on, so the order of a walk would not do.
_numbers = WeakIdKeyDictionary()
_counter, _turns = itertools.count(), itertools.count()
_gain, _forward_seconds = 1.0, 0.0


def install() -> None:
    torch.autograd.backward = _averaging(torch.autograd.backward, "grad_tensors", _average_leaves)
    torch.autograd.grad = _averaging(torch.autograd.grad, "grad_outputs", _average_results)


def register(module: nn.Module) -> bool:
    """Its gradients are averaged from now on, even after an unsplit call: a GPU's differ in the last bits.

    Returns whether any of its parameters is new.
    """
    new = [parameter for parameter in module.parameters() if parameter not in _numbers]
    for parameter in new:
        _numbers[parameter] = next(_counter)
    return bool(new)


def expect(gain: float, forward_seconds: float) -> None:
    """For the report."""
    global _gain, _forward_seconds
    if torch.is_grad_enabled() and forward_seconds:
        _gain += (gain - _gain) * forward_seconds / (_forward_seconds + forward_seconds)
        _forward_seconds += forward_seconds


def _averaging(plain: Callable[..., Any], seeds_name: str, finish: Callable[..., Any]) -> Any:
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
        if (leaves := _shared_leaves(roots)) is None or not _meet([*roots, *seeds], leaves):
            return plain(**given)
        limit, _forward_seconds = _BACKWARD_TO_FORWARD * _forward_seconds, 0.0
        weight = lockstep.size * lockstep.is_leader if divergence.is_parting() else 1.0
        if finish is _average_leaves and loaders.weight is not None:
            weight = loaders.weight
        if weight != 1:
            given[seeds_name] = [_weighted(root, seed, weight) for root, seed in zip(roots, seeds, strict=True)]

        def differentiate() -> Any:
            with ledger.sharing(_gain, limit):
                return plain(**given)

        # A GPU's nodes would run on another thread, which cannot meet, and in no fixed order with the CPU's.
        with torch.autograd.set_multithreading_enabled(False):
            return finish(differentiate, leaves, given.get("inputs"))

    return averaging


def _shared_leaves(roots: Sequence[Any]) -> list[Tensor] | None:
    """Those to average, in the same order on every rank. None if the graph has nothing to do with other ranks."""
    with ledger.checking():
        nodes = graph.nodes(roots)
        leaves = [leaf for leaf in graph.leaves(nodes) if not policy.is_sharded(leaf)]
    if loaders.weight is not None:
        loaders.note_backward()
        _register_weights([leaf for leaf in leaves if leaf not in _numbers])
        leaves = [leaf for leaf in leaves if leaf in _numbers]
    leaves.sort(key=lambda leaf: _numbers.get(leaf, math.inf))
    is_shared = (leaves and leaves[0] in _numbers) or any(map(exchange.crosses_ranks, nodes))
    return leaves if is_shared and not lockstep.is_alone else None


def _register_weights(leaves: list[Tensor]) -> None:
    """With --split-data a leaf is a weight, or else an input, which differs between the ranks or looks like a batch."""
    if not leaves:
        return
    own = [(fingerprints.of_sample(leaf), loaders.is_like_batch(leaf)) for leaf in leaves]
    notes = lockstep.meet(f"backward() for {len(leaves)} new tensors", own)
    for leaf, by_rank in zip(leaves, zip(*notes or (), strict=True), strict=False):
        is_common = fingerprints.first_stray([[fingerprint] for fingerprint, _ in by_rank]) is None
        if isinstance(leaf, nn.Parameter) or (is_common and not by_rank[0][1]):
            _numbers[leaf] = next(_counter)


def _meet(losses: Sequence[Any], leaves: list[Tensor]) -> bool:
    """The loss shows whether the labels, and all else after the model call, are the same on every rank."""
    with ledger.checking():
        if loaders.weight is None:
            note = [fingerprints.of_tensor(each) for each in losses if isinstance(each, Tensor)]
        else:
            note = [fingerprints.of_sample(leaf) for leaf in leaves[next(_turns) % max(1, len(leaves)) :][:1]]
    notes = lockstep.meet(f"backward() for {len(leaves)} tensors of {sum(map(Tensor.numel, leaves))} numbers", note)
    if notes is not None and not divergence.is_parting() and (stray := fingerprints.first_stray(notes)) is not None:
        if loaders.weight is None:
            divergence.part(f"rank {stray} has another loss than rank 0")
        else:
            lockstep.disband(
                f"rank {stray} has other weights than rank 0. With --split-data each rank has its own training loss, "
                "so a learning rate must not depend on that. With --auto it may"
            )
    return not lockstep.is_alone


def _average_leaves(run: Callable[[], None], leaves: list[Tensor], inputs: Any) -> None:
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


def _average_results(run: Callable[[], Any], leaves: list[Tensor], inputs: Any) -> Any:
    def average(source: Any, gradient: Tensor | None) -> Tensor | None:
        if loaders.weight is None:
            return _average(gradient)
        if gradient is None or not isinstance(source, Tensor) or source not in _numbers:
            return gradient
        return _average(gradient * loaders.weight)

    results = run()
    if isinstance(results, dict):
        return {name: average(inputs[name], gradient) for name, gradient in results.items()}
    return tuple(map(average, _as_tuple(inputs), results))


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
