"""Deals out ranks, generation after generation, to the workers that are there."""

import dataclasses
from collections.abc import Callable, Sequence

from halay._config import Placement
from halay._control.messages import Message
from halay._control.seating import arrange
from halay._launch.elastic.workers import Worker, by_host, in_rank_order, place

# Each change of size interrupts training, so a newcomer waits this long for others that are still starting.
_COMPANY_SECONDS = 5.0
# The time that a worker has to exit once its script has been cut short, and once it has been told to leave.
_EXIT_SECONDS = 10.0
_LEAVING_SECONDS = 600.0


class Roster:
    def __init__(self, most: int, send: Callable[[Worker, Message], None]) -> None:
        self.workers: dict[int, Worker] = {}  # Every process that has not exited, or has yet to start.
        self.generation = 0
        self.ranked: list[Worker] = []  # As the present generation began.
        self.has_trained = False
        self.most = most
        self._send = send
        self._is_over = self._is_changing = False

    @property
    def active(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.is_dismissed]

    @property
    def members(self) -> list[Worker]:
        """Those without whom the next generation cannot begin."""
        return [worker for worker in self.active if self.is_member(worker)]

    @property
    def waiting(self) -> list[Worker]:
        return [worker for worker in self.active if worker.card is not None]

    @property
    def holders(self) -> list[Worker]:
        return [worker for worker in self.active if worker.holds_state]

    def is_member(self, worker: Worker) -> bool:
        return worker.rank is not None or (worker.is_founder and not self.generation)

    def hear(self, worker: Worker, message: Message, now: float) -> None:
        worker.is_preempted |= bool(message.get("leaving"))
        if "card" in message:
            worker.card, worker.report, worker.waits_since = message["card"], message["report"], now
            worker.call, worker.progress = worker.report["call"], worker.report["progress"]
            worker.is_asked_for_door = False
            if worker.report["trouble"]:
                self.give_up_generation(worker, "failed")
        elif "door" in message and worker.card is not None:
            worker.card = message["door"]
        elif "synced" in message:
            worker.holds_state = worker.is_training = self.has_trained = True
            worker.error = ""
        elif "returned" in message:
            worker.is_training, worker.error = False, message["returned"]
            worker.call, worker.progress = message["call"], message["progress"]
        elif "ended" in message and (worker.error or worker.is_dismissed):
            worker.must_exit_by = now + _EXIT_SECONDS

    def give_up_generation(self, culprit: Worker, how: str) -> None:
        """End every wait of the members, who may not hear of the loss by themselves. `how` follows "rank 1"."""
        if culprit.rank is not None and not self._is_over:
            self._is_over = True
            for worker in self.members:
                self._send(worker, {"over": self.generation, "absent": culprit.number, "how": how})

    def expected_placements(self) -> dict[Worker, Placement]:
        """For workers that have no rank yet. The local rank is the slot, whose GPU no other worker has chosen."""
        staying = [worker for worker in self.active if not worker.is_going or worker.holds_state]
        placements = place(in_rank_order(staying, len(staying))) if staying else {}
        if not self.generation:
            return placements
        return {
            worker: dataclasses.replace(each, local_rank=worker.slot, local_size=max(each.local_size, worker.slot + 1))
            for worker, each in placements.items()
        }

    def stand_newcomers_aside(self) -> None:
        """Only in a script that uses elastic.run, where they come back for a seat."""
        fresh = [worker for worker in self.waiting if worker.report["is_first_call"] and not worker.is_going]
        if fresh and (self.has_trained or any(worker.call for worker in self.members)):
            placements = self.expected_placements()
            for worker in fresh:
                worker.card = None
                self._send(worker, {"aside": vars(placements[worker])})

    def retire_leavers(self, now: float, *, everybody: bool = False) -> list[Worker]:
        """The last one that holds the state first hands it over, if it can, and else writes it to disk."""
        retired = []
        for worker in sorted(self.waiting, key=lambda worker: worker.claim):
            if worker.is_going or everybody:
                is_last = worker.holds_state and len(self.holders) == 1
                if everybody or not is_last or (worker.is_preempted and not self._ready_newcomers()):
                    worker.is_dismissed, worker.must_exit_by = True, now + _LEAVING_SECONDS
                    retired.append(worker)
                    self._send(worker, {"retire": True, "save": is_last or (everybody and worker.rank == 0)})
        return retired

    def announce_change(self, now: float) -> None:
        """Ask the members to come back at their next commit, if that would change anything."""
        if self._is_changing or not self.generation:
            return
        members, ready = self.members, self._ready_newcomers()
        is_anyone_starting = any(worker.rank is None and worker.card is None for worker in self.active)
        has_joiners = any(not is_anyone_starting or now - worker.waits_since >= _COMPANY_SECONDS for worker in ready)
        has_leavers = any(worker.is_surplus and self.holders != [worker] for worker in members)
        if has_joiners or has_leavers:
            self._is_changing = True
            for worker in members:
                self._send(worker, {"change": self.generation})

    def ask_for_checkpoint(self) -> None:
        if holders := [worker for worker in self.waiting if worker.holds_state]:
            self._send(max(holders, key=lambda worker: worker.claim), {"save": True})

    def propose(self) -> list[Worker] | None:
        """The next generation, in rank order. None until the leaders of its hosts have opened their doors."""
        waiting = self.waiting
        is_handover = any(worker.is_going for worker in waiting)
        ranked = in_rank_order(waiting, max(self.most, 2 * is_handover))
        leaders = [group[0] for group in by_host(ranked).values()]
        closed = [leader for leader in leaders if len(leaders) > 1 and leader.card and not leader.card["port"]]
        for leader in closed:
            if not leader.is_asked_for_door:
                leader.is_asked_for_door = True
                self._send(leader, {"door": True})
        return None if closed else ranked

    def seat(self, ranked: Sequence[Worker]) -> None:
        self.generation += 1
        self.ranked = list(ranked)
        self._is_over = self._is_changing = False
        numbers, placements = [worker.number for worker in ranked], place(ranked)
        seats = arrange([worker.card for worker in ranked if worker.card])
        for worker in self.workers.values():
            worker.rank = None
        for rank, (worker, seat) in enumerate(zip(ranked, seats, strict=True)):
            worker.rank, worker.card = rank, None
            seat[0] = vars(placements[worker])
            self._send(worker, {"seat": seat, "generation": self.generation, "workers": numbers})

    def _ready_newcomers(self) -> list[Worker]:
        joining = [worker for worker in self.waiting if worker.rank is None and not worker.is_going]
        return [worker for worker in joining if not worker.report["is_first_call"]]
