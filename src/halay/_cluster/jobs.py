"""A cluster's job: one shell command at a time, kept by the launcher node, so that it outlives whoever started it."""

import enum
from dataclasses import dataclass

from halay._cluster import access, operations
from halay._cluster.errors import BadRequestError

_MOST_BYTES = 100_000


class JobState(enum.StrEnum):
    RUNNING = "Running"
    STOPPING = "Stopping"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    STOPPED = "Stopped"
    LOST = "Lost"  # With the launcher node.


@dataclass(frozen=True)
class Rank:
    """As in `halay status`."""

    rank: int | None  # None for a worker that has yet to join.
    host: str
    state: str
    operation: str | None
    waiting_share: float | None


@dataclass(frozen=True)
class Series:
    unit: str
    points: list[tuple[float, float]]  # Seconds since the job's start, and the rate.


@dataclass(frozen=True)
class Job:
    id: str
    command: str
    state: JobState
    exit_code: int | None
    seconds: float
    ranks: list[Rank]
    throughput: list[Series]  # The rate that the script prints, if any, and then its rate of collectives.
    log: str  # Its output from `log_start` up to `log_end`, which count bytes.
    log_start: int
    log_end: int
    log_size: int


def start_job(name: str, command: str) -> Job | None:
    if not command.strip() or "\0" in command:
        raise BadRequestError("command", "Give the command to run, such as: horovodrun -np 2 python train.py")
    if len(encoded := command.encode(errors="replace")) > _MOST_BYTES:
        raise BadRequestError("command", f"A command has at most {_MOST_BYTES:,} bytes. Put it into a script.")
    return _ask(name, "start", given=encoded.decode())


def stop_job(name: str) -> Job | None:
    """The job gets SIGTERM and time to save its state. A second call kills it."""
    return _ask(name, "stop")


def show_job(name: str, offset: int | None = None) -> Job | None:
    """The newest job, with up to 256 KiB of its output: from `offset`, or else the last."""
    return _ask(name, "show", "" if offset is None else str(offset))


def _ask(name: str, *arguments: str, given: str = "") -> Job | None:
    fields = access.call(operations.show(name), "job.py", *arguments, given=given)["job"]
    if fields is None:
        return None
    fields["state"] = JobState(fields["state"])
    fields["ranks"] = [Rank(**rank) for rank in fields["ranks"]]
    fields["throughput"] = [Series(each["unit"], list(map(tuple, each["points"]))) for each in fields["throughput"]]
    return Job(**fields)
