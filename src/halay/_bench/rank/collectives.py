"""Times torch.distributed's calls on one rank, and checks what they compute. Nothing here knows the back end."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halay._bench.rank import WrongResult
from halay._bench.rank.batches import time_batches
from halay._bench.rank.lockstep import Meeting
from halay._bench.rank.patterns import PATTERN, PERIOD

dist: Any = torch.distributed

_PATTERN = torch.from_numpy(PATTERN)
_ROOT = 0
_SECONDS_LATE = 0.005


@dataclass(frozen=True)
class Call:
    """Each input holds the pattern plus its mark. Each output must then hold the sum of the inputs with its marks."""

    run: Callable[[], object]
    inputs: Sequence[tuple[Tensor, int]] = ()
    outputs: Sequence[tuple[Tensor, Sequence[int]]] = ()


class Calls:
    """A method for each collective. `size` is the bytes of its larger side, of which each rank's piece is a share."""

    def __init__(self, size: int, rank: int, ranks: int) -> None:
        self._count, self._piece_count = size // 4, max(1, size // 4 // ranks)
        self._rank, self._ranks = rank, range(ranks)

    def all_reduce(self) -> Call:
        tensor = _floats(self._count)
        return Call(lambda: dist.all_reduce(tensor), [(tensor, self._rank)], [(tensor, self._ranks)])

    def broadcast(self) -> Call:
        tensor = _floats(self._count)
        return Call(lambda: dist.broadcast(tensor, _ROOT), [(tensor, self._rank)], [(tensor, [_ROOT])])

    def reduce(self) -> Call:
        tensor = _floats(self._count)
        outputs = [(tensor, self._ranks)] if self._rank == _ROOT else []
        return Call(lambda: dist.reduce(tensor, _ROOT), [(tensor, self._rank)], outputs)

    def all_gather(self) -> Call:
        piece, pieces = self._piece(), self._pieces()
        return self._gathering(lambda: dist.all_gather(pieces, piece), piece, pieces)

    def all_gather_single(self) -> Call:
        piece, (whole, pieces) = self._piece(), self._whole()
        function = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return self._gathering(lambda: function(whole, piece), piece, pieces)

    def gather(self) -> Call:
        piece, pieces = self._piece(), self._pieces() if self._rank == _ROOT else None
        return self._gathering(lambda: dist.gather(piece, pieces, _ROOT), piece, pieces or [])

    def scatter(self) -> Call:
        piece, pieces = self._piece(), self._pieces() if self._rank == _ROOT else None
        outputs = [(piece, [self._mark(_ROOT, self._rank)])]
        return Call(lambda: dist.scatter(piece, pieces, _ROOT), self._addressed(pieces or []), outputs)

    def reduce_scatter(self) -> Call:
        piece, pieces = self._piece(), self._pieces()
        return Call(lambda: dist.reduce_scatter(piece, pieces), self._addressed(pieces), [(piece, self._arriving())])

    def reduce_scatter_single(self) -> Call:
        piece, (whole, pieces) = self._piece(), self._whole()
        function = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return Call(lambda: function(piece, whole), self._addressed(pieces), [(piece, self._arriving())])

    def all_to_all(self) -> Call:
        sent, received = self._pieces(), self._pieces()
        return self._swapping(lambda: dist.all_to_all(received, sent), sent, received)

    def all_to_all_single(self) -> Call:
        (source, sent), (target, received) = self._whole(), self._whole()
        return self._swapping(lambda: dist.all_to_all_single(target, source), sent, received)

    def ping_pong(self) -> Call:
        """There and back, in pairs of ranks. An odd one out does nothing."""
        if (partner := self._rank ^ 1) not in self._ranks:
            return Call(lambda: None)
        sent, received = _floats(self._count), _floats(self._count)

        def serve() -> None:
            dist.send(sent, partner)
            dist.recv(received, partner)

        def answer() -> None:
            dist.recv(received, partner)
            dist.send(sent, partner)

        return Call(answer if self._rank % 2 else serve, [(sent, self._rank)], [(received, [partner])])

    def barrier(self) -> Call:
        return Call(lambda: dist.barrier())

    def _gathering(self, run: Callable[[], object], piece: Tensor, pieces: Sequence[Tensor]) -> Call:
        return Call(run, [(piece, self._rank)], [(each, [sender]) for sender, each in enumerate(pieces)])

    def _swapping(self, run: Callable[[], object], sent: Sequence[Tensor], received: Sequence[Tensor]) -> Call:
        outputs = [(piece, [mark]) for piece, mark in zip(received, self._arriving(), strict=True)]
        return Call(run, self._addressed(sent), outputs)

    def _addressed(self, pieces: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
        return [(piece, self._mark(self._rank, receiver)) for receiver, piece in enumerate(pieces)]

    def _arriving(self) -> list[int]:
        return [self._mark(sender, self._rank) for sender in self._ranks]

    def _mark(self, sender: int, receiver: int) -> int:
        return sender + receiver * len(self._ranks)

    def _piece(self) -> Tensor:
        return _floats(self._piece_count)

    def _pieces(self) -> list[Tensor]:
        return [self._piece() for _ in self._ranks]

    def _whole(self) -> tuple[Tensor, Sequence[Tensor]]:
        whole = _floats(self._piece_count * len(self._ranks))
        return whole, whole.chunk(len(self._ranks))


class TimedCall:
    def __init__(self, name: str, size: int, rank: int, ranks: int, lockstep: Meeting) -> None:
        self._name, self._rank, self._ranks, self._lockstep = name, rank, ranks, lockstep
        self._call: Call = getattr(Calls(size, rank, ranks), name)()

    def time(self, calls: int, batches: int) -> list[float]:
        """The seconds a call, for each batch of calls. The check goes first, and so is the warm-up too."""
        if self._name == "barrier":
            self._check_barrier()
        else:
            check_values(self._name, self._call)
        for tensor, _ in self._call.inputs:
            tensor.zero_()  # any other value, summed in place again and again, would overflow
        return time_batches(self._call.run, self._lockstep, calls, batches)

    def _check_barrier(self) -> None:
        self._lockstep.wait()
        if self._rank == self._ranks - 1:
            time.sleep(_SECONDS_LATE)
        entered = time.monotonic_ns()
        self._call.run()
        left = time.monotonic_ns()
        if left < max(self._lockstep.gather(entered)):
            raise WrongResult("barrier returned before every rank had called it")


def check_values(name: str, call: Call) -> None:
    for tensor, _ in call.outputs:
        tensor.fill_(-1)
    for tensor, mark in call.inputs:
        for rows in _periods(tensor):
            rows.copy_(_PATTERN[: rows.shape[1]] + mark)
    call.run()
    for number, (tensor, marks) in enumerate(call.outputs):
        # Small whole numbers add up exactly, in whatever order a contestant takes them.
        period = _PATTERN * len(marks) + sum(marks)
        if not all((rows.numpy() == period[: rows.shape[1]].numpy()).all() for rows in _periods(tensor)):
            expected = period.repeat(len(tensor) // PERIOD + 1)[: len(tensor)]
            index = int((tensor != expected).nonzero()[0])
            raise WrongResult(f"element {index} of output {number} of {name} is {tensor[index]}, not {expected[index]}")


def _periods(tensor: Tensor) -> Iterator[Tensor]:
    """Views with a row for each period: the whole ones, and the rest."""
    rest = len(tensor) % PERIOD
    yield tensor[: len(tensor) - rest].view(-1, PERIOD)
    yield tensor[len(tensor) - rest :].view(1, rest)


def _floats(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.float32)
