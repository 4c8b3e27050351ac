"""Keeps the contestants' jobs, and gives them turns."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from halay._bench.contestants import Contestant
from halay._bench.job import Job, JobFailure
from halay._bench.remote_job import RemoteJob

T = TypeVar("T")


class Contest:
    """A contestant that fails is dropped and named in `failures`. The others go on."""

    def __init__(self, contestants: Sequence[Contestant], jobs: dict[str, Job]) -> None:
        self._contestants = contestants
        self._jobs = jobs
        self.failures: dict[str, str] = {}
        self.withdrawals: dict[tuple[str, str], str] = {}  # why a contestant can't do a part

    def entered_in(self, part: str) -> list[str]:
        names = [contestant.name for contestant in self._contestants if part in contestant.parts]
        return [name for name in names if (name, part) not in self.withdrawals]

    def take_turns(self, names: Sequence[str], turn: Callable[[str, Job], T]) -> dict[str, T]:
        results = {}
        for name in names:
            if name not in self.failures:
                try:
                    results[name] = turn(name, self._jobs[name])
                except JobFailure as failure:
                    self.failures[name] = str(failure)
                    self._jobs[name].close()  # a rank left spinning would slow the others
        return results


@contextlib.contextmanager
def open_contest(contestants: Sequence[Contestant], ranks: int, timeout: float) -> Iterator[Contest]:
    with contextlib.ExitStack() as stack:
        jobs = {
            each.name: (RemoteJob if each.is_remote else Job)(each, each.ranks or ranks, timeout)
            for each in contestants
        }
        for job in jobs.values():
            stack.callback(job.close)
        contest = Contest(contestants, jobs)
        contest.take_turns(list(jobs), lambda _, job: job.start())
        contest.take_turns(list(jobs), lambda _, job: job.wait_until_ready())
        yield contest
        contest.take_turns(list(jobs), lambda _, job: job.finish())


def rotated(names: Sequence[T], repeat: int) -> list[T]:
    """The order of turns in one repeat. It changes, so that nobody always goes first."""
    first = repeat % len(names) if names else 0
    return [*names[first:], *names[:first]]
