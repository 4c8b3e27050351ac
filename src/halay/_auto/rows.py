"""Which rows of a batch are whose."""


def counts(rows: int, size: int) -> list[int]:
    """The first ranks take the remainder, as in a reducescatter."""
    return [rows // size + (rank < rows % size) for rank in range(size)]


def share(rows: int, rank: int, size: int) -> tuple[int, int]:
    """The rank's first row, and its number of rows."""
    each, remainder = divmod(rows, size)
    return rank * each + min(rank, remainder), each + (rank < remainder)
