"""Which rows of a batch are whose."""

from typing import Any, NamedTuple

from halay._auto.lockstep import lockstep
from halay._request import divide_rows


class Share(NamedTuple):
    """One rank's rows of a batch."""

    rows: int
    start: int
    own: int

    @property
    def fraction(self) -> float:
        return self.own / self.rows

    def take(self, whole: Any) -> Any:
        """From a list, or a tensor whose first dimension has the rows. None stays None."""
        return None if whole is None else whole[self.start : self.start + self.own]


def own_share(rows: int) -> Share:
    counts = divide_rows(rows, lockstep.size)
    return Share(rows, sum(counts[: lockstep.rank]), counts[lockstep.rank])
