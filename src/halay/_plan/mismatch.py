"""Decides whether the members' announcements of one call fit together, and words it if they don't."""

from collections.abc import Callable, Iterator, Mapping

from halay._plan.members import Members, describe_call
from halay._plan.posts import Announcement
from halay._request import ANY_ROWS, SPARSE_ROWS, Kind, Signature


def find_mismatch(announcements: Mapping[int, Announcement], members: Members) -> str | None:
    """The error for this call, if any. Members without an announcement have joined."""
    first = announcements[min(announcements)]
    problem = _refusal(announcements, members) or _difference(announcements, members)
    if not problem and len(announcements) < len(members) and not _allows_joined(first.signature):
        joined = members.describe(set(range(len(members))) - set(announcements))
        problem = f": {joined} called join(), and until every rank has, only allreduce and barrier work"
    return problem and describe_call(first.signature, first.label) + problem


def describe_deadlock(waits: Mapping[int, Announcement], members: Members) -> str:
    waiters: dict[str, list[int]] = {}
    for member, announcement in sorted(waits.items()):
        waiters.setdefault(describe_call(announcement.signature, announcement.label), []).append(member)
    calls = ", ".join(f"{members.describe(group)} in {call}" for call, group in waiters.items())
    return f"The ranks wait for each other: {calls}. {members.wording.same_calls}"


def _allows_joined(signature: Signature) -> bool:
    """A joined rank has no data. It can add nothing to a sum, but it cannot stand in for rows or for a root."""
    is_sparse_sum = signature.note == SPARSE_ROWS and not signature.devices
    return is_sparse_sum or signature.kind in (Kind.ALLREDUCE, Kind.BARRIER)


def _refusal(announcements: Mapping[int, Announcement], members: Members) -> str | None:
    for member, announcement in sorted(announcements.items()):
        if announcement.refusal is not None:
            return f": {members.describe([member])} could not make this call: {announcement.refusal}"
    return None


def _difference(announcements: Mapping[int, Announcement], members: Members) -> str | None:
    if len({announcement.signature.digest for announcement in announcements.values()}) == 1:
        return None
    signatures = {member: announcement.signature for member, announcement in sorted(announcements.items())}
    for subject, aspect in _aspects(next(iter(signatures.values()))):
        holders: dict[str, list[int]] = {}
        for member, signature in signatures.items():
            holders.setdefault(aspect(signature), []).append(member)
        if len(holders) > 1:
            return f"{subject}: " + ", ".join(
                f"{members.describe(group)} {'has' if len(group) == 1 else 'have'} {value}"
                for value, group in holders.items()
            )
    return None


def _aspects(first: Signature) -> Iterator[tuple[str, Callable[[Signature], str]]]:
    """Ways to differ, the most telling first. Each may assume that those before it are equal."""
    yield "", lambda signature: f"called {signature.call or signature.kind.value}"
    yield "", lambda signature: signature.note or "a plain tensor"
    yield "", lambda signature: f"op {signature.op.name}"
    yield "", lambda signature: f"root_rank {signature.root}"
    yield "", lambda signature: f"{len(signature.tensors)} tensor(s)"
    for index in range(len(first.tensors)):
        yield from _tensor_aspects(first, index)
    yield "", lambda signature: f"prescale_factor {signature.prescale}"
    yield "", lambda signature: f"postscale_factor {signature.postscale}"
    yield "", lambda signature: signature.text


def _tensor_aspects(first: Signature, index: int) -> Iterator[tuple[str, Callable[[Signature], str]]]:
    subject = f", tensor {index}" if len(first.tensors) > 1 else ""
    yield subject, lambda signature: f'"{signature.names[index]}"' if signature.names else "no name"
    if first.names:
        subject = f', tensor "{first.names[index]}"'
    yield subject, lambda signature: f"dtype {signature.tensors[index].dtype}"
    yield subject, lambda signature: f"shape {signature.tensors[index].shape}".replace(str(ANY_ROWS), "any")
    yield subject, lambda signature: _describe_place(signature.devices[index] if signature.devices else "")


def _describe_place(device_type: str) -> str:
    return f"a tensor on a {device_type} device" if device_type else "a tensor in host memory"
