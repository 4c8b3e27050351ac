"""A worker as a rank: how it finds its seat, and how it keeps its peers from waiting for a call that has raised."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from halay._config import Placement, Settings
from halay._control.patience import TICK_SECONDS, StartWatch
from halay._control.seating import Card, Seat
from halay._errors import HorovodInternalError, MismatchError
from halay._runtime import current, lifecycle
from halay._runtime.meeting import usher
from halay.ray._supervisor import Renewal

_ADVICE = "Every worker must call it. Allow more time with RayExecutor.create_settings(timeout_s=...)."


class Rank:
    def __init__(self, placement: Placement, node: str, supervisor: Any) -> None:
        self._placement, self._node, self._supervisor = placement, node, supervisor
        usher.appoint(self._take_seat)

    def run(self, number: int, renewal: Renewal, work: Callable[[], object]) -> tuple[object, bool]:
        """This rank's part of a call that all make. Returns the result and the receipt."""
        try:
            if renewal is not Renewal.NONE:
                lifecycle.shutdown()
            if renewal is Renewal.SHUTDOWN_AND_INIT:  # An executable calls init() only once, in its constructor.
                lifecycle.init()
            return work(), self._is_in_session()
        except BaseException as error:
            self._fail(number, error)
            raise

    def _is_in_session(self) -> bool:
        if current.session is None:
            return False
        place = current.session.placement
        return (place.rank, place.size) == (self._placement.rank, self._placement.size)

    def _fail(self, number: int, error: BaseException) -> None:
        """Under a launcher the process would now exit, which is what ends its peers' waits there."""
        rank, session = self._placement.rank, current.session
        has_lost_a_peer = isinstance(error, HorovodInternalError) and not isinstance(error, MismatchError)
        if session is not None:
            has_lost_a_peer |= session.has_failed_a_call  # A framework may have wrapped the error.
            session.abort()
        text = None if has_lost_a_peer else "".join(traceback.format_exception(error))
        cause = None
        with contextlib.suppress(RayError):  # The supervisor's node may be what was lost.
            cause = ray.get(self._supervisor.report.remote(number, rank, self._is_in_session(), text))
        error.add_note(f"halay: this is rank {rank} ({self._placement.hostname}).")
        if cause and has_lost_a_peer:
            error.add_note(f"halay: rank {cause.rank} failed first:\n{cause.text}")

    def _take_seat(self, settings: Settings, among: Sequence[int], card: Card) -> Seat:
        rank, watch = self._placement.rank, StartWatch(settings, "init()", _ADVICE)
        # Nodes may have the same name, and even the same machine.
        card = card._replace(host=f"{self._node}/{card.network}")
        pending = self._supervisor.seat.remote(rank, list(among), card._asdict())
        try:
            while not ray.wait([pending], timeout=TICK_SECONDS)[0]:
                if watch.is_due() and (missing := ray.get(self._supervisor.name_missing.remote(rank))):
                    watch.complain(missing)
            answer = ray.get(pending)
        except RayError as error:
            raise HorovodInternalError(f"init(): rank {rank} has lost the actor at which the ranks meet") from error
        except BaseException:
            with contextlib.suppress(RayError):
                ray.get(self._supervisor.leave.remote(rank))
            raise
        if "absent" in answer:
            raise HorovodInternalError(
                f"init(): rank {answer['absent']} {answer['how']} while rank {rank} waited for it"
            )
        return Seat.from_json(answer["seat"])
