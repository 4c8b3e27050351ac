"""The errors that Halay raises, and the notices that it prints."""

import contextlib
import sys


class HorovodInternalError(RuntimeError):
    """A collective failed. Unless it is a `MismatchError`, the job has lost a rank."""


class MismatchError(HorovodInternalError):
    """The ranks made calls that do not fit together. The job is still usable, and a retry won't help."""


def notice(text: str) -> None:
    """Tell the user something on standard error, in one write so that ranks don't interleave."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed or None
        sys.stderr.write(f"halay: {text}\n")
        sys.stderr.flush()


def list_ranks(ranks: list[int]) -> str:
    """`rank 1` or `ranks 0, 2-5`, from sorted ranks."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(parts)}"
