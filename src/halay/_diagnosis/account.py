"""What is known of a rank at one moment, as plain data."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class State(enum.StrEnum):
    STARTING = "starting"  # It has not called init(), or is a newcomer that has yet to join.
    RUNNING = "running"
    WAITING = "waiting"  # In a collective, or in init().
    BUSY = "busy"  # In a long call that holds the GIL.
    STARVED = "starved"  # Ready to run, but it gets no core.
    FROZEN = "frozen"
    SUSPENDED = "suspended"  # By Ctrl-Z.
    FINISHED = "finished"  # Its script has ended, but not its process.
    EXITED = "exited"
    UNREACHABLE = "unreachable"  # Its host does not answer.


class OpenCall(NamedTuple):
    """One that a rank has made, and that is not finished."""

    name: str
    process_set: str = ""  # As in "process set 1 (ranks 0, 2)". Empty for a meeting, such as init().
    is_blocking: bool = True
    # Whom it waits for, once the wait is long enough for a warning.
    overdue_for: str = ""


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str


class Account(NamedTuple):
    number: int  # As in `Address`.
    host: str
    state: State
    pid: int | None = None
    rank: int | None = None
    calls: Sequence[OpenCall] = ()  # Blocking ones first.
    waiting_share: float | None = None
    stack: Sequence[StackFrame] = ()  # The innermost last. Empty if it could not be asked.
    note: str = ""  # It completes "rank 1 ...".
    command: Sequence[str] = ()  # An agent leaves it out, as it knows the job's.
    calls_made: int | None = None  # Collectives, since its process began.

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Account":
        raw = cls(*fields)
        calls, stack = [OpenCall(*call) for call in raw.calls], [StackFrame(*frame) for frame in raw.stack]
        return raw._replace(state=State(raw.state), calls=calls, stack=stack, command=tuple(raw.command))


class JobAccount(NamedTuple):
    job: str  # The same on every host.
    command: Sequence[str]
    accounts: Sequence[Account]
    is_elastic: bool = False
    # Only under our launcher.
    launcher_host: str = ""
    launcher_pid: int = 0

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "JobAccount":
        return cls(**fields)._replace(accounts=[Account.from_json(each) for each in fields["accounts"]])
