"""What the measurement of training is in every framework: two kinds of block, and the check of the weights."""

import abc
import time
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray

from halay._bench.rank import WrongResult
from halay._bench.rank.lockstep import Meeting

BATCH_SIZE = 64
CLASSES = 10
# Low, so that a model never learns its one batch by heart: denormal gradients would slow its steps.
LEARNING_RATE = 1e-3
GRADIENT_TOLERANCE = 1e-3

AfterStep = Callable[[int], None]


class Blocks(abc.ABC):
    """Times two copies of one model: a plain one, and one that the contestant has hooked."""

    remark = ""  # what a reader of this contestant's figure must know

    def __init__(self, exchanges: bool, lockstep: Meeting) -> None:
        self._exchanges = exchanges
        self._lockstep = lockstep

    def time_together(self, steps: int) -> float:
        elapsed, _ = self._time_block(steps, together=True)
        return elapsed / steps

    def time_alone(self, steps: int) -> float:
        # A library whose threads poll would slow this reference too, and so flatter itself.
        elapsed, background = self._time_block(steps, together=False)
        return (elapsed - background) / steps

    def check_weights(self) -> None:
        checksum = 0
        for weight in self._weights():
            checksum = zlib.crc32(weight.tobytes(), checksum)
        if self._exchanges and not self._lockstep.all_hold(checksum):
            raise WrongResult("the weights differ from another rank's after training")

    def _time_block(self, steps: int, together: bool) -> tuple[float, float]:
        """The seconds that passed, and the CPU seconds that background threads used in that time."""
        marks = []

        def after_step(steps_done: int) -> None:
            if steps_done == 1:  # the first step brings this copy's weights back into the cache
                self._lockstep.wait()
                background = self._background_cpu_seconds()
                marks.append((time.perf_counter(), background))
            elif steps_done == steps + 1:
                marks.append((time.perf_counter(), self._background_cpu_seconds()))

        self._train(together, steps + 1, after_step)
        (started, background_before), (ended, background_after) = marks
        return ended - started, background_after - background_before

    @abc.abstractmethod
    def _train(self, together: bool, steps: int, after_step: AfterStep) -> None:
        """Takes that many steps with one of the copies, and gives `after_step` the count after each.

        Ranks that exchange nothing must still meet once a step. Waiting for the slowest rank is a cost of
        synchronous training as such, and not of the library.
        """

    @abc.abstractmethod
    def _weights(self) -> Iterable[NDArray[Any]]:
        """Those of the hooked copy."""

    @abc.abstractmethod
    def _background_cpu_seconds(self) -> float:
        """The CPU time so far of the threads that take no part in computing a step."""
