"""When an elastic job must stop trying, and what it is then blamed on."""

import signal
from collections.abc import Sequence
from typing import NamedTuple

from halay._launch.blame import Exit, Failure, exit_code
from halay._launch.elastic.workers import Worker

# Recoveries in a row that bring no progress: with the same workers as before, and with any.
_FUTILE_RETRIES = 3
_FUTILE_RECOVERIES = 20


class Loss(NamedTuple):
    """A worker or a host that the job has lost."""

    failure: Failure
    worker: Worker | None = None
    end: Exit | None = None

    @property
    def is_own_fault(self) -> bool:
        """Whether it ended by the script's doing, which would happen again."""
        if self.worker is None or self.end is None or self.end.status < 0:
            return False
        return not self.worker.is_training or self.end.status == 0

    def because(self, consequence: str) -> Failure:
        return self.failure._replace(text=f"{self.failure.text}\nhalay: {consequence}")


def describe_exit(worker: Worker, end: Exit) -> Loss:
    text = f"{worker} {end.how}"
    if end.status == 0:
        text += " while the job still needed it"
    elif worker.error:
        text += f", after {worker.error.splitlines()[0]}".removesuffix(".")
    witness = worker.number if end.status not in (0, -signal.SIGKILL) else None
    return Loss(Failure(exit_code(end.status) or 1, f"{text}.", witness), worker, end)


class Judge:
    def __init__(self, reset_limit: int | None) -> None:
        self.losses: list[Loss] = []  # Since the present generation began.
        self._reset_limit = reset_limit
        self._progress = 0
        self._futile_retries = self._futile_recoveries = 0
        self._last_error: tuple[int, int] | None = None  # Its generation, and the progress until then.

    @property
    def cause(self) -> Loss | None:
        """A worker that failed for the loss of another may have exited sooner than that one."""
        gone = {loss.worker.number for loss in self.losses if loss.worker}

        def innocence(loss: Loss) -> tuple[bool, bool]:
            return (loss.end.lost in gone, loss.end.status == 0) if loss.end else (False, False)

        return min(self.losses, key=innocence, default=None)

    def note(self, loss: Loss, generation: int) -> Failure | None:
        """An error on one worker may be its hardware's. If it comes again with no progress made, it is the script's."""
        self.losses.append(loss)
        worker = loss.worker
        if worker is None or not worker.error or not (worker.holds_state or worker.is_founder):
            return None  # Newcomers that cannot join cost only their slots.
        earlier, self._last_error = self._last_error, (generation, worker.progress)
        if earlier and generation > earlier[0] and worker.progress <= earlier[1]:
            return loss.because("that is the second error with no progress in between, so the job is not retried.")
        return None

    def before_reset(self, resets: int, before: Sequence[Worker], after: Sequence[Worker]) -> Failure | None:
        if self._reset_limit is not None and resets > self._reset_limit:
            return self._blame(
                f"the job's workers have changed more often than --reset-limit {self._reset_limit} allows."
            )
        earlier, self._progress = self._progress, max(worker.progress for worker in after)
        if self._progress > earlier:
            self._futile_retries = self._futile_recoveries = 0
        troubled = [worker for worker in after if worker.report["trouble"]]
        if self._progress > earlier or not troubled:
            return None
        self._futile_recoveries += 1
        self._futile_retries = self._futile_retries + 1 if set(before) == set(after) else 0
        if self._futile_retries < _FUTILE_RETRIES and self._futile_recoveries < _FUTILE_RECOVERIES:
            return None
        # The one that gave up first is the likeliest cause.
        first = min(troubled, key=lambda worker: worker.waits_since)
        return self._blame(
            f"the job has failed {self._futile_recoveries} times in a row with no progress, so it is not retried. "
            f"The last error of {first} was: {first.report['trouble']}"
        )

    def _blame(self, text: str) -> Failure:
        return self.cause.because(text) if self.cause else Failure(1, text)
