"""Why a process set has ended, in the terms of its transport and in words."""

from halay._config import FREEZE_ADVICE
from halay._errors import HorovodInternalError
from halay._plan.members import Members
from halay._transport.interface import Cause, Fault

_WHAT_HAPPENED = {
    Cause.DIED: "died",
    Cause.EXITED: "exited",
    Cause.INTERRUPTED: "was interrupted inside a collective",
    Cause.FAILED: "failed inside a collective",
    Cause.STALLED: "reached the stall time limit",
    Cause.UNREACHABLE: "could no longer be reached over the network",
    Cause.FROZEN: "was frozen",
}


class StallError(HorovodInternalError):
    """A wait outlasted the stall time limit."""


def cause_of(error: BaseException) -> Cause:
    """What the peers are told when an error makes this member fall out of step with them."""
    if isinstance(error, StallError):
        return Cause.STALLED
    return Cause.FAILED if isinstance(error, Exception) else Cause.INTERRUPTED


def describe_ending(error: BaseException) -> str:
    """What that member's other calls say, after "did not finish:"."""
    return str(error) if isinstance(error, StallError) else f"it was ended by {error!r}"


def explain_fault(fault: Fault, call: str, members: Members, me: int) -> HorovodInternalError:
    cause, culprit = fault.args
    return HorovodInternalError(describe_fault(call, Cause(cause), culprit, members, me))


def describe_fault(call: str, cause: Cause, culprit: int, members: Members, me: int) -> str:
    happened = members.wording.shut_down if cause is Cause.SHUT_DOWN else _WHAT_HAPPENED[cause]
    who = f"{members.describe([culprit])} {happened}"
    if culprit == me:
        return f"{call}: {who}, so this call cannot finish. {members.wording.start_again}"
    advice = f". {FREEZE_ADVICE}" if cause is Cause.FROZEN else ""
    return f"{call}: {who} while rank {members.ranks[me]} waited for it{advice}"
