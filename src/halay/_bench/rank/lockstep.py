"""Keeps ranks in step with a spin on shared counters, using no contestant's code."""

import abc
import mmap
import os
from pathlib import Path

_SLOT = 8  # 64-bit words for each rank: a cache line


class Meeting(abc.ABC):
    @abc.abstractmethod
    def wait(self) -> None:
        """Returns when every rank has called this as often as this one has."""

    @abc.abstractmethod
    def gather(self, value: int) -> list[int]:
        """Every rank's value, in rank order."""

    def all_hold(self, value: int) -> bool:
        """Whether every rank passed the same value."""
        return set(self.gather(value)) == {value}


class Lockstep(Meeting):
    def __init__(self, path: Path, rank: int, size: int) -> None:
        with path.open("a+b") as file:
            file.truncate(size * _SLOT * 8)
            self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._mine = rank * _SLOT
        self._slots = range(0, size * _SLOT, _SLOT)

    def wait(self) -> None:
        self._words[self._mine] = count = self._words[self._mine] + 1
        for slot in self._slots:
            while self._words[slot] < count:
                os.sched_yield()  # returns at once, unless another rank needs this core

    def gather(self, value: int) -> list[int]:
        self._words[self._mine + 1] = value
        self.wait()
        values = [self._words[slot + 1] for slot in self._slots]
        self.wait()
        return values
