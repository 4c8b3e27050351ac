"""The driver's handle on the actors of one job."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError

from halay._config import RAY_JOB_VARIABLE, SECRET_VARIABLE
from halay._control.messages import new_secret
from halay._control.seating import deal_ranks
from halay.ray._placement import Demand, Room
from halay.ray._supervisor import Renewal, Supervisor
from halay.ray._worker import Whereabouts, Worker

# Past an actor's limit a call waits for an earlier one to end, and the supervisor's wait for later ones.
_CALLS_AT_ONCE = 1_000_000

Work = Callable[[Worker], object]


class Crew:
    def __init__(self, demand: Demand, seconds: float, variables: Mapping[str, str]) -> None:
        """It returns when every worker knows its rank. `seconds` is how long it waits for room."""
        self._numbers = itertools.count()
        self._renewal: Any = Renewal.NONE  # Later a reference, for which Ray holds the next call back.
        with contextlib.ExitStack() as cleanup:
            room = Room(demand, seconds, cleanup)
            self._supervisor = room.start_actor(Supervisor, demand.workers, max_concurrency=_CALLS_AT_ONCE)
            workers = room.start_workers(Worker)
            places: list[Whereabouts] = room.first_answers([worker.locate.remote() for worker in workers])
            ranks = deal_ranks([place.node for place in places], [place.hostname for place in places])
            self._workers = [workers[index] for index, _ in ranks]
            gpus = gpu_variables([places[index] for index, _ in ranks])
            common = {**variables, RAY_JOB_VARIABLE: os.urandom(12).hex(), SECRET_VARIABLE: new_secret()}
            joins = [workers[n].join.remote(at, gpus[at.rank] | common, self._supervisor) for n, at in ranks]
            ray.get(joins)
            self._cleanup = cleanup.pop_all()

    def submit(self, work: Work) -> tuple[list[Any], Any]:
        """References to each rank's result, and to the rank that is to blame if the call fails."""
        wrapped = [ray.put(work)]
        number = next(self._numbers)
        pairs = [each.take_part.options(num_returns=2).remote(number, self._renewal, wrapped) for each in self._workers]
        culprit = self._supervisor.follow.remote(number, [receipt for _, receipt in pairs])
        self._renewal = self._supervisor.settle.remote(number)
        return [result for result, _ in pairs], culprit

    def call(self, work: Work) -> list[Any]:
        results, culprit = self.submit(work)
        rank = None
        with contextlib.suppress(RayActorError):  # The workers' own errors say more than that of the supervisor.
            rank = ray.get(culprit)
        if rank is not None:
            for result in results:  # Otherwise Ray would print each peer's error as one that nobody has handled.
                result.future()
            try:
                ray.get(results[rank])
            except RayActorError as error:
                error.add_note(f"halay: that actor was rank {rank}. Call shutdown() and start() for new workers.")
                raise
        return ray.get(results)

    def call_first(self, function: Callable[[Any], object]) -> Any:
        return ray.get(self._workers[0].execute.remote(function))

    def disband(self) -> None:
        if ray.is_initialized():  # Otherwise Ray has ended the actors, and a call would start it anew.
            self._cleanup.close()


def gpu_variables(places: Sequence[Whereabouts]) -> list[dict[str, str]]:
    """By rank. Each sees the job's GPUs on its node, since scripts choose theirs by local rank."""
    listed: dict[str, list[str]] = {}
    for place in places:
        listed.setdefault(place.node, []).extend(map(str, place.gpus))
    # CUDA rejects a list that names a device twice, as it would for workers with a fraction each.
    return [{"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(listed[at.node]))} if at.gpus else {} for at in places]
