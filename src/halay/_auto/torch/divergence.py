"""What happens when the ranks turn out to hold different data.

Rank 0 goes on alone. But the gradient of an earlier split call may still need the others. Until then they stay, nothing
more is split, and only rank 0's loss counts.
"""

from halay._auto.lockstep import lockstep
from halay._auto.torch import exchange

ADVICE = (
    "Something in the script differs between processes, such as a seed from the clock, os.urandom or the order of "
    "files on different hosts"
)

_reason = ""


def is_parting() -> bool:
    return bool(_reason) and not lockstep.is_alone


def part(reason: str) -> None:
    """On every rank, after the same meeting."""
    global _reason
    _reason = _reason or f"{reason}. {ADVICE}"
    if lockstep.why_not_alone:
        lockstep.disband(_reason)
    leave_if_free()


def leave_if_free() -> None:
    debts = lockstep.meet("a model call", exchange.has_debts())
    if debts is not None and not debts[0]:
        lockstep.disband(_reason)
