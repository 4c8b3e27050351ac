"""Checks that all ranks are in the same call of an elastic function, which a newcomer's script may not have reached."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from halay._errors import notice
from halay._runtime.membership import Standing
from halay._runtime.session import Session

_ADVICE = "Train in one call of one function, and keep the loop's variables in the state."

standing = Standing()


class Invocation(NamedTuple):
    function: str
    state_number: int
    arguments: str  # Only the plain ones.

    def __str__(self) -> str:
        return f"{self.function}({self.arguments}) with the script's state number {self.state_number}"


def enter(
    func: Callable[..., object], state_number: int, args: Sequence[object], kwargs: Mapping[str, object]
) -> Invocation:
    standing.call += 1
    shown = ["state", *map(_show, args), *(f"{name}={_show(value)}" for name, value in kwargs.items())]
    return Invocation(getattr(func, "__name__", type(func).__name__), state_number, ", ".join(shown))


def follow_rank_0(session: Session, own: Invocation, commit: int) -> int:
    """Take on rank 0's standing, and return the number of its commit. It raises only on a rank that cannot follow."""
    post = [commit, standing.call, standing.progress, *own] if session.placement.rank == 0 else []
    commit, number, progress, *fields = json.loads(
        session.agree("elastic.run", "", json.dumps(post).encode())[0] or b""
    )
    theirs, is_out_of_step = Invocation(*fields), number != standing.call
    # Within one call, arguments may rightly differ between ranks.
    if own[:2] != theirs[:2] or (is_out_of_step and own != theirs):
        raise RuntimeError(f"elastic.run: this rank has called {own}, but rank 0 is in {theirs}. {_ADVICE}")
    if is_out_of_step:
        notice(
            f"this worker has called {own.function}() {standing.call} times, and rank 0 {number} times. "
            "That is right only if the loop around the calls goes by the state."
        )
    standing.call, standing.progress = number, progress
    return int(commit)


def _show(value: object) -> str:
    return repr(value)[:100] if isinstance(value, int | float | str) else "..."
