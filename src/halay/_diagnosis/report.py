"""From the ranks' accounts to the words of a stall report. It does no I/O."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from halay._diagnosis.account import Account, OpenCall, StackFrame, State
from halay._errors import list_hosts, list_ranks

_MISSING_GROUPS = 6
_WAITING_GROUPS = 2
_NAMED_CALLS = 3
_LIST_CHARACTERS = 60
_BY_STATE = {
    State.BUSY: "slow: in a long call that holds the GIL",
    State.STARVED: "slow: ready to run, but the host gives it no core",
    State.FROZEN: "frozen: stopped by a signal, a debugger or a cgroup's freezer",
    State.SUSPENDED: "suspended by Ctrl-Z",
    State.FINISHED: "finished: the script has ended, but not the process",
    State.UNREACHABLE: "unreachable: the host does not answer",
}


class Diagnosis(NamedTuple):
    # Those that have not made the call, as far as that is known.
    missing: Sequence[int] = ()
    # Lines to follow the first, each after a newline.
    details: str = ""
    # Whether this rank is the one to warn, of all that wait too long.
    is_speaker: bool = True


def diagnose(call: OpenCall, me: int, accounts: Mapping[int, Account], suspects: Collection[int] = ()) -> Diagnosis:
    """`accounts` has the members that could be asked, by rank. `suspects` are those that the transport waits for."""
    waiting = [rank for rank, account in accounts.items() if rank == me or _has_made(call, account)]
    missing = sorted(accounts.keys() - waiting)
    unknown = sorted(set(suspects) - accounts.keys())
    lines = _grouped(accounts, {rank: _why_missing(accounts[rank]) for rank in missing}, _MISSING_GROUPS)
    if unknown:
        lines.append(f"  {list_ranks(unknown)}: cannot be asked from here. Run `halay status` on the host")
    elif call.process_set and not missing and not _is_message(call):
        lines.append("  all have made this call, so it is the transfer that is slow or stuck")
    lines += _grouped(accounts, {rank: _how_present(call, accounts[rank]) for rank in waiting}, _WAITING_GROUPS)
    overdue = [
        rank
        for rank, account in accounts.items()
        if any(each.overdue_for and each.process_set == call.process_set for each in account.calls)
    ]
    return Diagnosis(sorted(missing + unknown), "".join(f"\n{line}" for line in lines), min([me, *overdue]) == me)


def describe_absent(workers: Sequence[Account]) -> str:
    """Lines to follow the notice that an elastic job waits for these to call init()."""
    accounts = {account.number: account for account in workers}
    words = {number: _why_missing(account) for number, account in accounts.items()}
    return "".join(f"\n{line}" for line in _grouped(accounts, words, _MISSING_GROUPS, "worker"))


def _describe_frame(frame: StackFrame) -> str:
    return f'File "{frame.file}", line {frame.line}, in {frame.function}'


def _is_message(call: OpenCall) -> bool:
    return call.name.startswith(("send to ", "recv from "))


def _has_made(call: OpenCall, account: Account) -> bool:
    """A rank that has joined stands in for every call of that set."""
    return any(each.process_set == call.process_set and each.name in (call.name, "join") for each in account.calls)


def _how_present(call: OpenCall, account: Account) -> str:
    same = [each for each in account.calls if each.process_set == call.process_set]
    if call.name != "join" and any(each.name == "join" for each in same):
        return "joined"
    is_blocked = not account.calls or any(each.is_blocking and each.name == call.name for each in same)
    return f"{'waiting in' if is_blocked else 'has started'} {_in_full(call)}"


def _why_missing(account: Account) -> str:
    if account.state is State.BUSY and account.note:
        return f"slow: {account.note}"
    if account.state in _BY_STATE:
        return _BY_STATE[account.state]
    if account.state is State.EXITED:
        return f"finished: {account.note}"
    if account.state is State.WAITING:
        other = account.calls[0]
        awaited = f", waiting for {other.overdue_for}" if other.overdue_for else ""
        return f"in a different {'call' if _is_message(other) else 'collective'}: {_in_full(other)}{awaited}"
    if account.state is State.STARTING:
        return f"slow: {account.note or 'has not called init() yet'}"
    if account.note:
        return f"finished: {account.note}"
    if started := [_in_full(each) for each in account.calls]:
        more = f" and {len(started) - _NAMED_CALLS} more" if len(started) > _NAMED_CALLS else ""
        return f"slow: in no collective, but has started {', '.join(started[:_NAMED_CALLS])}{more}"
    return "slow: in no collective"


def _in_full(call: OpenCall) -> str:
    return f"{call.name} of {call.process_set}" if call.process_set else call.name


def _list(numbers: list[int], noun: str) -> str:
    """Scattered numbers don't form ranges, and there may be thousands."""
    listed = list_ranks(numbers).removeprefix("rank")
    if len(listed) > _LIST_CHARACTERS:
        listed = f"{listed[:_LIST_CHARACTERS].rpartition(',')[0]}, ... ({len(numbers)} in all)"
    return noun + listed


def _grouped(accounts: Mapping[int, Account], words: Mapping[int, str], limit: int, noun: str = "rank") -> list[str]:
    """Ranks with the same words and stack share an entry. The rarest come first, as the likeliest causes."""
    groups: dict[tuple[str, tuple[StackFrame, ...]], list[int]] = {}
    for rank in sorted(words):
        groups.setdefault((words[rank], tuple(accounts[rank].stack)), []).append(rank)
    entries = sorted(groups.items(), key=lambda entry: len(entry[1]))
    lines = []
    for (text, stack), ranks in entries[:limit]:
        shown = list_hosts(accounts[rank].host for rank in ranks)
        lines += [f"  {_list(ranks, noun)} ({shown}): {text}", *(f"      {_describe_frame(frame)}" for frame in stack)]
    if rest := sorted(rank for _, ranks in entries[limit:] for rank in ranks):
        lines.append(f"  {_list(rest, noun)}: see `halay status`")
    return lines
