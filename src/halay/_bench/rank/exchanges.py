"""Times a contestant's broadcast, allgather, reducescatter or alltoall on one rank, and checks what it computes."""

import numpy as np

from halay._bench.rank import WrongResult
from halay._bench.rank.backends import ROOT, Backend
from halay._bench.rank.batches import time_batches
from halay._bench.rank.lockstep import Meeting
from halay._bench.rank.patterns import PATTERN, aligned_values, fill, verify

# Once it has freed a block this large, glibc's malloc reuses smaller ones in place of mapping new pages.
_LARGEST_REUSED = 31 << 20


def marks(name: str, rank: int, ranks: int) -> tuple[list[int], list[list[int]]]:
    """Each piece of the input holds the pattern plus its mark. Each of the output sums the pieces with its marks."""
    addressed = [rank + receiver * ranks for receiver in range(ranks)]
    arriving = [sender + rank * ranks for sender in range(ranks)]
    return {
        "broadcast": ([rank], [[ROOT]]),
        "allgather": ([rank], [[sender] for sender in range(ranks)]),
        "reducescatter": (addressed, [arriving]),
        "alltoall": (addressed, [[mark] for mark in arriving]),
    }[name]


class TimedExchange:
    """`size` is the bytes of the larger side, of which each rank's piece is a share."""

    def __init__(self, name: str, size: int, backend: Backend, meeting: Meeting) -> None:
        np.empty(_LARGEST_REUSED, np.uint8)  # so that all contestants' malloc is in one state, whatever ran before
        self._name, self._meeting = name, meeting
        self._inputs, self._outputs = marks(name, backend.rank, backend.size)
        self._piece = max(1, size // 4 // max(len(self._inputs), len(self._outputs)))
        self._values = aligned_values(4 * self._piece * len(self._inputs))
        self._run = backend.bind_exchange(name, self._values, self._piece * len(self._outputs))

    def time(self, calls: int, batches: int) -> list[float]:
        """The check goes first, and so is the warm-up too."""
        self.check()
        return time_batches(self._run, self._meeting, calls, batches)

    def check(self) -> None:
        for number, mark in enumerate(self._inputs):
            fill(self._values.reshape(-1, self._piece)[number], PATTERN + mark)
        result = np.asarray(self._run())
        if result.shape != (count := self._piece * len(self._outputs),):
            raise WrongResult(f"{self._name} gave the shape {result.shape}, not ({count},)")
        for number, summed in enumerate(self._outputs):
            piece = result.reshape(-1, self._piece)[number]
            verify(piece, PATTERN * len(summed) + sum(summed), f"piece {number} of {self._name}")
        result.fill(-1)  # or the next check could find this result in the same memory
