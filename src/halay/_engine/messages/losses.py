"""Decides which sends and receives fail when a member has left. The others go on."""

from halay._engine.faults import describe_fault
from halay._engine.messages.mailroom import Mailroom
from halay._errors import HorovodInternalError
from halay._plan.members import Members
from halay._transport.interface import ORDERLY, Cause

# These concern only the calls that need the member. Any other cause ends all.
DEPARTURES = (*ORDERLY, Cause.DIED)


def fail_stranded(room: Mailroom, fault: tuple[int, int] | None, members: Members, me: int) -> None:
    """`fault` is the process set's."""
    for delivery in list(room.pending):
        lost = room.find_lost_peer(delivery) if room.gone else None
        if lost is not None:
            cause = room.gone[lost]
            # A member that leaves after another's death has most likely left because of it.
            if fault and (fault[1] == lost or fault[0] == Cause.DIED):
                cause, lost = Cause(fault[0]), fault[1]
            text = describe_fault(str(delivery), cause, lost, members, me)
            if delivery.member is None and cause in ORDERLY:
                text += ", and no other sender is left"
            room.fail(delivery, HorovodInternalError(text), lost)
        elif fault:
            # The set keeps only its first fault. Until then it says that all are there, and from then on links do.
            if fault[0] == Cause.DIED and not room.watch(fault[1]):
                room.gone[fault[1]] = Cause.DIED
            for member in room.awaited(delivery):
                room.watch(member)
