"""What a rank does once it has waited too long: it finds out what the others are doing."""

import socket
from collections.abc import Callable, Collection, Mapping

from halay._diagnosis import desk
from halay._diagnosis.account import Account, OpenCall
from halay._diagnosis.presence import presence, shorten
from halay._diagnosis.report import Diagnosis, diagnose
from halay._diagnosis.sockets import list_numbers
from halay._diagnosis.survey import survey


def consult(
    call: OpenCall,
    me: int,
    ranks: Mapping[int, int] | None = None,
    suspects: Collection[int] = (),
    is_called_off: Callable[[], object] = lambda: False,
) -> Diagnosis:
    """`ranks` has the rank of each member by its number. Without it, the call is for all, and numbers are ranks."""
    try:
        accounts = _gather(is_called_off)
    except OSError:  # Such as a lack of descriptors. The stall itself must still be reported.
        return Diagnosis()
    if not accounts:
        return Diagnosis()
    if ranks is None:
        ranks = {account.number: account.number for account in accounts}
    by_rank = {ranks[account.number]: account for account in accounts if account.number in ranks}
    return diagnose(call._replace(name=shorten(call.name)), me, by_rank, suspects)


def consult_in_meeting(is_called_off: Callable[[], object] = lambda: False) -> Diagnosis:
    """For a wait in init(), or for the members of a new process set."""
    if presence.address is None or (meeting := presence.meeting) is None:
        return Diagnosis()
    ranks = {number: number for number in presence.meeting_numbers} or None
    return consult(meeting, presence.address.number, ranks, (), is_called_off)


def _gather(is_called_off: Callable[[], object]) -> list[Account]:
    if presence.address is None:
        return []
    job = presence.address.job
    try:
        if whole_job := desk.ask(job, is_called_off):
            return list(whole_job.accounts)
    except TimeoutError:  # The agent is stuck too.
        pass
    if is_called_off():
        return []
    return list(survey(job, list_numbers().get(job, ()), socket.gethostname()).values())
