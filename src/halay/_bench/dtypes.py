"""The time of an allreduce of 16-bit floats, beside that of as many bytes of float32."""

from collections.abc import Callable
from dataclasses import dataclass

from halay._bench.collectives import SHARE_OF_A_TURN
from halay._bench.contest import Contest
from halay._bench.figures import Figure, ratio
from halay._bench.turns import Lane, time_in_turns

DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class DtypeResult:
    contestant: str
    dtype: str
    size: int  # in bytes
    seconds: Figure
    of_float32: Figure  # the time divided by the same contestant's for float32


def measure_dtypes(
    contest: Contest, size: int, repeats: int, turn_seconds: float, on_repeat: Callable[[int], None]
) -> list[DtypeResult]:
    lanes = {
        (name, dtype): Lane(name, "time_allreduce", {"size": size, "dtype": dtype})
        for name in contest.entered_in("dtypes")
        for dtype in DTYPES
    }
    times = time_in_turns(contest, lanes, repeats, turn_seconds * SHARE_OF_A_TURN, on_repeat)
    return [
        DtypeResult(name, dtype, size, seconds, ratio(seconds.repeats, times[name, "float32"].repeats))
        for (name, dtype), seconds in times.items()
    ]
