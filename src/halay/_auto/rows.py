"""Which rows of a batch are whose."""


def counts(rows: int, size: int) -> list[int]:
    return [share(rows, rank, size)[1] for rank in range(size)]


def share(rows: int, rank: int, size: int) -> tuple[int, int]:
    """The rank's first row, and its number of rows. The first ranks take the remainder, as in a reducescatter."""
    each, remainder = divmod(rows, size)
    return rank * each + min(rank, remainder), each + (rank < remainder)
