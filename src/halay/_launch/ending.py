"""When the processes of an ending job get which signal."""

import enum
import math

# From a request to stop until SIGKILL, unless the user chooses.
GRACE_SECONDS = 3.0


class Step(enum.Enum):
    TERMINATE = enum.auto()  # SIGTERM to every process that has had no signal yet.
    KILL_RANKS = enum.auto()
    # After the ranks, so that helpers such as multiprocessing's resource tracker can remove their files.
    KILL_ALL = enum.auto()
    GIVE_UP = enum.auto()  # What SIGKILL does not end belongs to another user, or is stuck in the kernel.


_HELPER_SECONDS = 0.2
_CAUSE_SECONDS = 5.0
# Counted from the first SIGKILL, and longer than the above.
_GIVE_UP_SECONDS = 8.0
_RETRY_SECONDS = 0.05


class Ending:
    """The time of each step. A later reason to end can bring a step forward, but never delays it."""

    def __init__(self) -> None:
        self._times = dict.fromkeys(Step, math.inf)
        self._cause_spared_until = -math.inf

    def after_failure(self, now: float) -> None:
        """Peers see a death by themselves, so their own error handlers get to run before any signal."""
        self._bring_forward(Step.TERMINATE, now + 0.7)
        self.kill_at(now + 1.2)
        self._cause_spared_until = now + _CAUSE_SECONDS

    def spares_the_cause(self, now: float) -> bool:
        return now < self._cause_spared_until

    def after_last_rank(self, now: float) -> None:
        self._bring_forward(Step.TERMINATE, now + _HELPER_SECONDS)
        self.kill_at(now + 0.5)

    def kill_at(self, time: float) -> None:
        self._bring_forward(Step.KILL_RANKS, time)
        self._bring_forward(Step.KILL_ALL, time + _HELPER_SECONDS)
        self._bring_forward(Step.GIVE_UP, time + _GIVE_UP_SECONDS)

    def seconds_to_next_step(self, now: float) -> float | None:
        soonest = min(self._times.values())
        return None if soonest == math.inf else min(max(0.0, soonest - now), 3600.0)

    def take_due(self, now: float) -> list[Step]:
        due = [step for step, time in self._times.items() if time <= now]
        for step in due:
            # A process may fork between being listed and being killed.
            self._times[step] = now + _RETRY_SECONDS if step is Step.KILL_ALL else math.inf
        return due

    def _bring_forward(self, step: Step, time: float) -> None:
        self._times[step] = min(self._times[step], time)
