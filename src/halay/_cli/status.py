"""`halay status`."""

import json
import os
import shlex
import socket
from concurrent.futures import ThreadPoolExecutor

from halay._cli.arguments import Parser
from halay._cli.printing import print_result
from halay._diagnosis import desk
from halay._diagnosis.account import Account, JobAccount, State
from halay._diagnosis.sockets import list_desks, list_numbers
from halay._diagnosis.stacks import is_users
from halay._diagnosis.survey import survey
from halay._errors import notice

_ID_CHARACTERS = 8
_COMMAND_CHARACTERS = 100
_JOBS_AT_ONCE = 64


def make_parser() -> Parser:
    parser = Parser(
        prog="halay status",
        description="Show what each rank is doing, in your jobs with a launcher or a rank here.",
        example="halay status --json",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with each rank's stack")
    return parser


def main(arguments: list[str]) -> int:
    wants_json = make_parser().parse_args(arguments).json
    jobs = find_jobs()
    if wants_json:
        text = json.dumps({"jobs": [_as_json(job) for job in jobs]}, indent=2)
    else:
        text = "\n\n".join(map(_as_table, jobs)) or "No job of yours is running on this host."
    return print_result(f"{text}\n")


def find_jobs() -> list[JobAccount]:
    """A job may answer at several desks of one host. The fullest answer stands."""
    numbers = list_numbers()
    with ThreadPoolExecutor(_JOBS_AT_ONCE) as pool:
        found = pool.map(lambda name: _ask(name, numbers.get(name, set())), list_desks() | numbers.keys())
        jobs = {job.job: job for job in sorted(filter(None, found), key=lambda job: len(job.accounts))}
    return [jobs[name] for name in sorted(jobs)]


def _ask(name: str, numbers: set[int]) -> JobAccount | None:
    try:
        return _ask_desk_or_ranks(name, numbers)
    except (ValueError, TypeError, KeyError):
        notice("a job is left out, as its answer cannot be read. Use the `halay` of the version that it runs.")
    except OSError as error:
        notice(f"a job is left out, as it could not be asked: {error}")
    return None


def _ask_desk_or_ranks(name: str, numbers: set[int]) -> JobAccount | None:
    try:
        if job := desk.ask(name):
            return job
    except TimeoutError:
        notice("a job's agent does not answer. It may be frozen, so only ranks on this host are shown.")
    accounts = list(survey(name, numbers, socket.gethostname()).values())
    return JobAccount(name, max(tuple(account.command) for account in accounts), accounts) if accounts else None


def _in_order(job: JobAccount) -> list[tuple[int | None, Account]]:
    """With each one's rank. Newcomers, which have none, come last."""
    ranked = [(account.rank if job.is_elastic else account.number, account) for account in job.accounts]
    return sorted(ranked, key=lambda pair: (pair[0] is None, pair[0], pair[1].number))


def _as_json(job: JobAccount) -> dict[str, object]:
    launcher = {"host": job.launcher_host, "pid": job.launcher_pid} if job.launcher_pid else None
    ranks = [
        {
            "rank": rank,
            "worker": account.number if job.is_elastic else None,
            "host": account.host,
            "pid": account.pid,
            "state": account.state,
            "operation": account.calls[0].name if account.calls else None,
            "process_set": (account.calls[0].process_set or None) if account.calls else None,
            "waiting_share": account.waiting_share,
            "collectives": account.calls_made,
            "stack": [frame._asdict() for frame in account.stack],
        }
        for rank, account in _in_order(job)
    ]
    name = job.job[:_ID_CHARACTERS]
    return {"id": name, "command": job.command, "elastic": job.is_elastic, "launcher": launcher, "ranks": ranks}


def _as_table(job: JobAccount) -> str:
    rows = [["RANK", *["WORKER"] * job.is_elastic, "HOST", "PID", "STATE", "WAITING", "OPERATION", "WHERE"]]
    for rank, account in _in_order(job):
        share = None if account.waiting_share is None else f"{account.waiting_share:.0%}"
        cells = [rank, *[account.number] * job.is_elastic, account.host, account.pid, account.state, share]
        rows.append(
            ["-" if cell is None else _one_line(cell) for cell in (*cells, _operation(account), _where(account))]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([_heading(job), *(f"  {line}" for line in lines)])


def _heading(job: JobAccount) -> str:
    command = _one_line(shlex.join(job.command))
    if len(command) > _COMMAND_CHARACTERS:
        command = f"{command[:_COMMAND_CHARACTERS]}..."
    origin = f"launcher {job.launcher_pid} on {job.launcher_host}" if job.launcher_pid else "the ranks on this host"
    return f"job {job.job[:_ID_CHARACTERS]} ({'elastic, ' * job.is_elastic}{origin}): {command}"


def _operation(account: Account) -> str | None:
    if not account.calls:
        return None
    first, *others = account.calls
    where = f" of {first.process_set}" if first.process_set.startswith("process set") else ""
    return f"{first.name}{where}" + f" and {len(others)} more" * bool(others)


def _where(account: Account) -> str | None:
    if account.state in (State.EXITED, State.BUSY) and account.note:
        return account.note
    frame = next((frame for frame in reversed(account.stack) if is_users(frame)), None)
    frame = frame or next(reversed(account.stack), None)
    return frame and f"{os.path.basename(frame.file)}:{frame.line} in {frame.function}"


def _one_line(cell: object) -> str:
    return " ".join(str(cell).split())
