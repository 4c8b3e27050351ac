"""Which rank a failed job is blamed on, and how that is told."""

import re
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from halay._config import FREEZE_ADVICE, Placement

_TRACEBACK_LINES = 20
_OTHER_LINES = 5
_LINE_CHARACTERS = 1000
_TRACEBACK_HEADINGS = ("Traceback (most recent call last)", "Fatal Python error")


class Exit(NamedTuple):
    rank: int
    status: int  # The exit code, or minus the number of a fatal signal.
    lost: int | None = None  # The peer whose departure made a call on this rank raise.
    stopped: bool = False  # The agent had signalled this rank, so its status says nothing about the cause.
    frozen_for: float = 0.0  # The agent has given it up after these seconds, and kills it.

    @property
    def how(self) -> str:
        """The words that complete "rank 1 ..."."""
        return f"was frozen for {self.frozen_for:g} s" if self.frozen_for else describe_status(self.status)

    @property
    def failed(self) -> bool:
        return self.status != 0 and not self.stopped


class Failure(NamedTuple):
    code: int
    text: str
    witness: int | None = None  # The worker of an elastic job whose last error output belongs before the text.


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_status(status: int) -> str:
    """The words that complete "rank 1 ..."."""
    return f"exited with code {status}" if status >= 0 else f"was killed by {signal_name(-status)}"


def chain_of_losses(rank: int, lost_by: Callable[[int], int | None]) -> list[int]:
    """`rank`, the peer that it lost, the peer which that one lost, and so on."""
    chain = [rank]
    while (peer := lost_by(chain[-1])) is not None and peer not in chain:
        chain.append(peer)
    return chain


def find_failure(
    exits: Sequence[Exit],
    placements: Sequence[Placement],
    stderr: Mapping[int, bytes | bytearray],
    aborted: Failure | None = None,
) -> Failure | None:
    """The cause of the job's failure, from the exits in the order in which they were seen.

    That order alone misleads: a rank tells its peers that it is leaving before its process ends, and
    they may raise and exit sooner than it does. `aborted` is the cause if no rank is, as when a host is lost.
    """
    by_rank = {end.rank: end for end in exits}
    first = next((end for end in exits if end.failed), None)
    if first is None:
        return aborted
    ranks = chain_of_losses(first.rank, lambda rank: by_rank[rank].lost if rank in by_rank else None)
    if aborted and ranks[-1] not in by_rank:
        return aborted
    chain = [by_rank[rank] for rank in ranks if rank in by_rank]
    failed = [end for end in chain if end.failed][-1]
    cause = chain[-1]
    who = f"rank {cause.rank} ({placements[cause.rank].hostname})"
    if cause is failed:
        verdict = f"{who} {cause.how}"
        if cause.frozen_for:
            verdict += f". {FREEZE_ADVICE}".removesuffix(".")
        elif cause.status == -signal.SIGKILL:
            verdict += ". If nobody sent that signal, the machine may have run out of memory"
    else:
        how = "left the job, but did not exit," if cause.stopped else describe_status(0)
        verdict = (
            f"{who} {how} while rank {failed.rank} waited for it. "
            "Every rank must make the same collective calls, or call join() when it runs out of data"
        )
    # A rank that raised and then hung on its way out holds the traceback that matters.
    witness = cause if cause.stopped and _traceback_start(_lines(stderr.get(cause.rank, b""))) >= 0 else failed
    return Failure(exit_code(failed.status), f"{_quote(witness.rank, stderr)}{verdict}.")


def find_mpirun_failure(exits: Sequence[Exit], stderr: Mapping[int, bytes | bytearray]) -> Failure | None:
    """Only mpirun knows how its ranks ended. Of those with a traceback, the first to write is the likeliest cause."""
    if not exits or not exits[0].failed:
        return None
    status = exits[0].status
    witness = next((rank for rank in stderr if rank >= 0 and _traceback_start(_lines(stderr[rank])) >= 0), None)
    heading = "" if witness is None else _quote(witness, stderr)
    return Failure(exit_code(status), f"{heading}mpirun {describe_status(status)}.")


def find_mpirun_dead_end(own_errors: bytes | bytearray) -> Failure | None:
    """MPICH's mpirun doesn't notice that one of its logins has ended, and would wait for ever."""
    text = own_errors.decode(errors="replace")
    if lost := re.search(r"^Timeout, server (\S+) not responding", text, re.MULTILINE):
        return Failure(
            1,
            f"lost {lost[1]}: it is down or frozen, or the network is cut. "
            "To sit out longer outages, raise --gloo-timeout-seconds.",
        )
    if missing := re.search(r"(/\S*hydra_pmi_proxy): (No such file|(Command )?not found)", text):
        return Failure(1, f"a host has no {missing[1]}. Install MPICH at the same path on every host.")
    return None


def with_testimony(failure: Failure, stderr: Mapping[int, bytes | bytearray]) -> Failure:
    heading = "" if failure.witness is None else _quote(failure.witness, stderr, "worker")
    return Failure(failure.code, heading + failure.text)


def _quote(rank: int, stderr: Mapping[int, bytes | bytearray], noun: str = "rank") -> str:
    quoted = "".join(f"    {line}\n" for line in tail(stderr.get(rank, b"")))
    return f"the last error output of {noun} {rank}:\n{quoted}halay: " if quoted else ""


def exit_code(status: int) -> int:
    return status if status >= 0 else 128 - status


def tail(stderr: bytes | bytearray) -> list[str]:
    """The end of the last traceback, or else the last few lines."""
    lines = _lines(stderr)
    start = _traceback_start(lines)
    shown = lines[start:][-_TRACEBACK_LINES:] if start >= 0 else lines[-_OTHER_LINES:]
    return [line if len(line) <= _LINE_CHARACTERS else f"{line[:_LINE_CHARACTERS]}..." for line in shown]


def _lines(output: bytes | bytearray) -> list[str]:
    """The lines that are not blank, with only the last state of a progress bar."""
    lines = output.decode(errors="replace").split("\n")
    return [line.rstrip().rpartition("\r")[2] for line in lines if line.strip()]


def _traceback_start(lines: list[str]) -> int:
    starts = [index for index, line in enumerate(lines) if any(text in line for text in _TRACEBACK_HEADINGS)]
    return starts[-1] if starts else -1
