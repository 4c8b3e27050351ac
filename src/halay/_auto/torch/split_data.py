"""`--split-data`: model calls and backward passes where each rank has its own rows of the batch, from `loaders`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import halay.torch as hvd
from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.torch import backward, calls, fingerprints, loaders, structure
from halay._auto.torch._compat import is_ordinary
from halay._auto.torch.memory import buffers_of
from halay._auto.torch.plan import Call


def forward(call: Call) -> Any:
    if torch.is_grad_enabled() or loaders.is_in_loop():
        return _run_own_batch(call)
    # An evaluation. Each rank's batch norms have tracked its own shares. Rank 0's are those that a checkpoint holds.
    _adopt(call, buffers_of(call.module))
    return call.run_whole() if lockstep.is_alone else calls.split(call, batches_may_differ=True)


def _run_own_batch(call: Call) -> Any:
    if structure.is_lazy(call.module):
        with torch.no_grad():  # Its weights must exist before they are shared and used.
            call.run_whole()
    # It may have been built in a loop, from this rank's own random numbers.
    if backward.register(call.module.parameters()):
        _adopt(call, list(call.module.parameters()))
    loaders.note_model(call.module)
    gain = lockstep.size if loaders.is_in_loop() else 1
    with ledger.sharing(gain) as busy:
        result = call.run_whole()
    backward.expect(gain, busy[0])
    return result


def _adopt(call: Call, tensors: list[Tensor]) -> None:
    """Take rank 0's values."""
    tensors = [each for each in tensors if is_ordinary(each)]
    if tensors and lockstep.meet(f"a use of {call.name}, which has {len(tensors)} tensors to share") is not None:
        for handle in [hvd.broadcast_async_(tensor.data, 0) for tensor in tensors]:
            hvd.synchronize(handle)


class OwnLosses(backward.Losses):
    """Each rank's loss counts by its number of rows, and only the weights' gradients are averaged."""

    def __init__(self) -> None:
        self._turns = itertools.count()

    def choose(self, leaves: list[Tensor]) -> list[Tensor]:
        loaders.note_backward()
        if new := [leaf for leaf in leaves if not backward.is_registered(leaf)]:
            _register_weights(new)
        return list(filter(backward.is_registered, leaves))

    def evidence(self, losses: Sequence[Any], leaves: list[Tensor]) -> list[fingerprints.Fingerprint]:
        turn = next(self._turns)
        return [fingerprints.of_sample(leaves[turn % len(leaves)])] if leaves else []

    def part(self, stray: int) -> None:
        lockstep.disband(
            f"rank {stray} has other weights than rank 0. With --split-data each rank has its own training loss, "
            "so a learning rate must not depend on that. With --auto it may"
        )

    def weight(self, accumulates: bool) -> float:
        # autograd.grad() may be asked for an input's gradient too, which must stay as it is.
        return loaders.weight if accumulates else super().weight(accumulates)

    def result(self, source: Any, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not isinstance(source, Tensor) or not backward.is_registered(source):
            return gradient
        return backward.average(gradient * loaders.weight)


def _register_weights(leaves: list[Tensor]) -> None:
    """A leaf is a weight, or else an input, which differs between the ranks or looks like a batch."""
    own = [(fingerprints.of_sample(leaf), loaders.is_like_batch(leaf)) for leaf in leaves]
    notes = lockstep.meet(f"backward() for {len(leaves)} new tensors", own)
    for leaf, by_rank in zip(leaves, zip(*notes or (), strict=True), strict=False):
        is_common = fingerprints.first_stray([[fingerprint] for fingerprint, _ in by_rank]) is None
        if isinstance(leaf, nn.Parameter) or (is_common and not by_rank[0][1]):
            backward.register([leaf])
