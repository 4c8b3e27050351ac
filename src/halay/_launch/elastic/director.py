"""Runs an elastic job: starts workers where there is room, and decides when it regroups, waits and ends."""

import itertools
import math
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from halay._control.messages import Message
from halay._launch.blame import Exit, Failure
from halay._launch.elastic.judge import Judge, Loss, describe_exit
from halay._launch.elastic.roster import Roster
from halay._launch.elastic.slots import Slots
from halay._launch.elastic.workers import Worker, by_host, choose_host_to_drop, place
from halay._launch.job import Elasticity

_REMINDER_SECONDS = 60.0
# After a wait has reached the stall time limit, the time that the other members get to notice.
_STALLED_SECONDS = 5.0
_PREEMPTED = Failure(128 + signal.SIGTERM, "every worker that held the training state has been preempted.")


class Crew(Protocol):
    """Carries out the director's decisions."""

    def start(self, worker: Worker) -> None: ...

    def kill(self, worker: Worker) -> None: ...

    def send(self, worker: Worker, message: Message) -> None: ...

    def say(self, text: str) -> None: ...

    def say_where(self, text: str, workers: Sequence[Worker]) -> None:
        """As `say`, with what these workers are doing. It may take a few seconds."""

    def end(self, failure: Failure | None) -> None: ...


class Director:
    def __init__(self, terms: Elasticity, crew: Crew, clock: Callable[[], float]) -> None:
        self.roster = Roster(terms.most, crew.send)
        self.slots = Slots(terms.cooldown)
        self.is_ending = False
        self._terms = terms
        self._crew = crew
        self._clock = clock
        self._judge = Judge(terms.reset_limit)
        self._numbers = itertools.count()
        self._has_begun = False
        self._is_finishing = False  # The script has run to its end on some worker.
        self._finishers: set[Worker] = set()
        self._last_call = 0  # That worker's.
        self._short_since: float | None = None
        self._reminded_at = -math.inf

    @property
    def finishers(self) -> list[Worker]:
        return [worker for worker in self.roster.ranked if worker in self._finishers]

    def offer(self, capacities: Mapping[str, int]) -> None:
        self.slots.offer(capacities)

    def hear(self, number: int, message: Message) -> None:
        if worker := self.roster.workers.get(number):
            self.roster.hear(worker, message, self._clock())

    def note_exit(self, end: Exit) -> None:
        worker = self.roster.workers.pop(end.rank, None)
        if worker is None or self.is_ending:
            return
        if worker.is_dismissed and worker.is_surplus:
            self.slots.release(worker.host, worker.slot)
            return
        is_member = self.roster.is_member(worker)
        was_taken_away = bool(self.roster.generation) and end.status in (-signal.SIGKILL, -signal.SIGTERM)
        is_false_start = not (worker.holds_state or worker.is_dismissed or was_taken_away)
        self.slots.block(worker.host, worker.slot, self._clock(), is_false_start=is_false_start)
        if worker.is_dismissed:
            return
        if is_member and end.status == 0:
            self._finishers.add(worker)
            if worker.has_returned or not self.roster.has_trained:
                self._is_finishing, self._last_call = True, worker.call
                return
        loss = describe_exit(worker, end)
        if end.status:  # One that leaves in good order may have peers that are still in their last call.
            self.roster.give_up_generation(worker, "was lost")
            self._crew.say(loss.failure.text)
        if is_member and (failure := self._judge.note(loss, self.roster.generation)):
            self.end(failure)

    def lose_host(self, host: str, failure: Failure) -> None:
        lost = [worker for worker in self.roster.workers.values() if worker.host == host]
        members = set(self.roster.members)
        for worker in lost:
            del self.roster.workers[worker.number]
            self.slots.release(host, worker.slot)
        for worker in lost:
            self.roster.give_up_generation(worker, "was lost with its host")
        self.slots.block_the_rest(host, self._clock())
        if lost and not self.is_ending:
            self._crew.say(failure.text)
            if member := min(members.intersection(lost), key=lambda worker: worker.rank or 0, default=None):
                self._judge.note(Loss(failure, member), self.roster.generation)

    def end(self, failure: Failure | None) -> None:
        if not self.is_ending:
            self.is_ending = True
            self._crew.end(failure)

    def advance(self) -> None:
        """Act on all that has happened."""
        roster, now = self.roster, self._clock()
        if self.is_ending:
            roster.retire_leavers(now, everybody=True)
            return
        self._end_lingerers(now)
        self._let_go(now)
        if self.is_ending:
            return
        if self._is_everybody_gone():
            is_saving = any(worker.holds_state for worker in roster.workers.values())
            if self._is_finishing or not is_saving:
                self.end(self._last_word())
            return
        self._hire(now)
        roster.stand_newcomers_aside()
        roster.announce_change(now)
        if absent := [worker for worker in roster.members if worker.card is None]:
            self._await(absent, now)
        elif host := choose_host_to_drop(roster.waiting):
            self._drop_host(host)
        elif len(roster.waiting) < (1 if self._is_finishing and roster.has_trained else self._terms.least):
            self._endure_shortage(now)
        elif ranked := roster.propose():
            self._regroup(ranked)

    def _end_lingerers(self, now: float) -> None:
        for worker in [worker for worker in self.roster.workers.values() if worker.must_exit_by <= now]:
            self._crew.say(f"killing {worker}: it is out of the job, but its process does not end.")
            self._crew.kill(worker)
            self.note_exit(Exit(worker.number, 1))

    def _let_go(self, now: float) -> None:
        roster = self.roster
        for host, group in by_host(worker for worker in roster.active if not worker.is_preempted).items():
            for index, worker in enumerate(sorted(group, key=lambda worker: (not worker.holds_state, worker.slot))):
                worker.is_surplus = index >= self.slots.capacity(host)
        staying = sorted((worker for worker in roster.active if not worker.is_going), key=lambda w: w.rank is None)
        for worker in staying[self._terms.most :]:  # They were started for slots whose withdrawal was taken back.
            worker.is_surplus = True
        for worker in roster.waiting:
            if self._is_finishing and worker.holds_state and worker.call > self._last_call:
                self._crew.say(f"ending {worker}: its script goes on training after the job's has ended.")
                self._dismiss(worker)
        for worker in roster.active:
            is_too_late = self._is_finishing and not worker.is_founder
            if worker.rank is None and not worker.holds_state and (worker.is_surplus or is_too_late):
                self._dismiss(worker)
        for worker in roster.retire_leavers(now):
            self._crew.say(f"{worker} leaves: {'it got SIGTERM' if worker.is_preempted else 'its slot is withdrawn'}.")

    def _dismiss(self, worker: Worker) -> None:
        worker.is_dismissed = True
        self.roster.give_up_generation(worker, "was dropped")
        self._crew.kill(worker)

    def _is_everybody_gone(self) -> bool:
        roster = self.roster
        if roster.has_trained:
            # A newcomer that is in its first sync may yet get the state.
            return not roster.holders and all(worker.card is not None for worker in roster.members)
        return not roster.members and (self._is_finishing or bool(self._judge.losses))

    def _last_word(self) -> Failure | None:
        losses, cause = self._judge.losses, self._judge.cause
        if losses and all(loss.end and loss.end.status == 0 for loss in losses):  # The script exits from its loop.
            return None
        if not self._is_finishing:
            return cause.failure if cause else _PREEMPTED
        # Training is done. What follows it may have failed, and is usually rank 0's work.
        serious = [loss for loss in losses if loss.is_own_fault or (loss.worker and loss.worker.rank == 0)]
        return (cause if cause in serious else serious[0]).failure if cause and serious else None

    def _hire(self, now: float) -> None:
        free = self.slots.free(now)
        if self._is_finishing or not free or (not self._has_begun and free < self._terms.first):
            return
        is_first = not self._has_begun
        if is_first:
            self._has_begun, self._short_since = True, None
        roster = self.roster
        wanted = self._terms.most - sum(not worker.is_going for worker in roster.active)
        hired = [Worker(next(self._numbers), *place, is_first) for place in self.slots.take(wanted)]
        roster.workers.update({worker.number: worker for worker in hired})
        for worker in hired:
            self._crew.start(worker)

    def _await(self, absent: Sequence[Worker], now: float) -> None:
        """Some members are back. One that is busy for long is not dead, so only the stall check drops it."""
        back = [worker for worker in self.roster.members if worker.card is not None]
        if not back:
            return
        waited = now - min(worker.waits_since for worker in back)
        names = ", ".join(map(str, absent[:8])) + (" and more" if len(absent) > 8 else "")
        limit, flag = self._terms.stall_seconds, "--stall-check-shutdown-time-seconds"
        if not self.roster.generation:
            limit, flag = self._terms.start_seconds, "--start-timeout"
        elif any(worker.report["is_stalled"] for worker in back):
            limit = _STALLED_SECONDS
        if waited >= limit:
            failure = Failure(1, f"dropping {names}: the others have waited for as long as {flag} allows.")
            self._crew.say(failure.text)
            self._judge.note(Loss(failure), self.roster.generation)
            for worker in absent:
                self._dismiss(worker)
        elif min(waited, now - self._reminded_at) >= self._terms.warning_seconds:
            self._reminded_at = now
            goal = "notice that the job is regrouping" if self.roster.generation else "call init()"
            self._crew.say_where(f"the job has waited {waited:.0f} s for {names} to {goal}.", absent)

    def _drop_host(self, host: str) -> None:
        failure = Failure(1, f"dropping {host}: it and other hosts of the job cannot reach each other.")
        self._crew.say(failure.text)
        self._judge.note(Loss(failure), self.roster.generation)
        for worker in self.roster.active:
            if worker.host == host:
                self._dismiss(worker)
        self.slots.block_the_rest(host, self._clock())
        self.advance()

    def _endure_shortage(self, now: float) -> None:
        roster, terms, cause = self.roster, self._terms, self._judge.cause
        if self._has_begun:
            lack = f"the job has {_count(len(roster.waiting), 'worker')}, but --min-np is {terms.least}"
        else:
            lack = f"the hosts have {_count(self.slots.free(now), 'slot')}, but -np asks for {terms.first} to start"
        may_grow = not self._is_finishing and (
            bool(terms.script) or self.slots.will_free_any() or len(roster.active) >= terms.least
        )
        if self._short_since is None:
            self._short_since, self._reminded_at = now, -math.inf
            roster.ask_for_checkpoint()
        if not may_grow and (not roster.has_trained or (cause and cause.is_own_fault)):
            text = f"{lack}, and no other worker can come."
        elif now - self._short_since >= terms.timeout:
            text = f"{lack}, and none has come within {terms.timeout:g} s. Allow more time with --elastic-timeout."
        else:
            if now - self._reminded_at >= _REMINDER_SECONDS:
                self._reminded_at = now
                hint = "" if may_grow else " None can come without --blacklist-cooldown-range or a discovery script."
                self._crew.say(f"{lack}. Waiting up to {self._short_since + terms.timeout - now:.0f} s for more.{hint}")
            return
        self.end(cause.because(text) if cause else Failure(1, text))

    def _regroup(self, ranked: Sequence[Worker]) -> None:
        roster = self.roster
        if roster.generation and (failure := self._judge.before_reset(roster.generation, roster.ranked, ranked)):
            roster.ask_for_checkpoint()
            self.end(failure)
            return
        if not roster.generation:
            self._align_slots(ranked)
        else:
            for loss in self._judge.losses:
                if loss.end and loss.end.status == 0:
                    self._crew.say(loss.failure.text)
            joined = [str(worker.number) for worker in ranked if worker.rank is None]
            news = f" New: worker{'s' * (len(joined) > 1)} {', '.join(joined)}." if joined else ""
            self._crew.say(f"going on with {_count(len(ranked), 'rank')}; rank 0 is worker {ranked[0].number}.{news}")
        self._judge.losses.clear()
        self._finishers.clear()
        self._short_since = None
        roster.seat(ranked)

    def _align_slots(self, founders: Sequence[Worker]) -> None:
        """Each chooses its GPU by its first local rank, which differs from its slot if a founder has failed."""
        placements = place(founders)
        for host, group in by_host(founders).items():
            changes = self.slots.renumber(host, {worker.slot: placements[worker].local_rank for worker in group})
            for worker in by_host(self.roster.workers.values())[host]:
                worker.slot = changes.get(worker.slot, worker.slot)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
