"""The one rule for an effect: the ranks arrive, one performs it, and all go on with rank 0's outcome."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from halay._auto.effects import callers, names, storage
from halay._auto.effects.originals import directly, is_direct
from halay._auto.effects.outcome import Outcome
from halay._auto.lockstep import lockstep

Action = Callable[..., Any]


class _Report(NamedTuple):
    names: list[str]
    outcome: Outcome | None
    is_even: bool | None = None  # Whether every rank was there, if something was written.
    differing: Sequence[str] = ()


def nothing(*_: Any) -> None:
    pass


def is_own_business(paths: Sequence[Any] = ()) -> bool:
    """Whether each rank should simply make this call."""
    if is_direct() or (paths and all(names.is_private(names.absolute(names.translate(path))) for path in paths)):
        return True
    return callers.is_housekeeping()


def can_share() -> bool:
    return lockstep.can_meet and not is_own_business()


def share(
    what: str,
    act: Action,
    paths: Sequence[Any] = (),
    *,
    meanwhile: Action = nothing,
    otherwise: Action = nothing,
    is_minor: bool = False,
    is_anywhere: bool = False,
    reads: bool = False,
) -> Any:
    """Rank 0 calls `act(*paths)`. So does the first rank of each other file system, unless it only `reads`.

    The others call `meanwhile` and wait. One that cannot have rank 0's outcome returns that of `otherwise`. The ranks
    must come through the same lines, unless `what` names the place by itself and `is_anywhere`.
    """
    if is_own_business(paths):
        with directly():
            return act(*map(names.translate, paths))
    if not lockstep.can_meet:
        return _without_meeting(act, paths, otherwise, reads)
    place = what if is_anywhere else f"{what} at {callers.fingerprint():x}"
    own = [names.absolute(path) for path in paths]
    if missed := lockstep.missed.get(place):
        report = missed.popleft()
        targets = _adopt(paths, own, report.names)
        _take_part(act if not reads and _are_mine(targets) else meanwhile, targets, reads)
        return report.outcome.unwrap()
    mounts = [] if reads else [storage.mount_of(names.translate(name)) for name in own]
    arrivals = lockstep.meet_if_there(place, (own, mounts), is_minor)
    if 0 not in arrivals:
        return _without_leader(place, act, paths, otherwise, reads)
    targets = _adopt(paths, own, arrivals[0][0])
    is_whole = len(arrivals) == lockstep.size and all(len(each) == len(own) for each, _ in arrivals.values())
    everyones = list(zip(*(each for _, each in arrivals.values()), strict=True)) if is_whole else []
    performs = lockstep.is_leader if reads else _are_mine(targets, everyones)
    outcome = _take_part(act if performs else meanwhile, targets, reads)
    differing = [] if reads else _differing([each for each, _ in arrivals.values()])
    told = outcome if lockstep.is_leader or outcome.error else None
    reports = lockstep.follow_up(place, _Report(own, told, None if reads else is_whole, differing))
    if 0 not in reports:  # It was interrupted.
        return otherwise(*targets)
    if not performs and not reads:
        for target in targets:
            storage.refresh(names.absolute(target))
    if reports[0].outcome.error is None:
        _part_if_failed(what, reports)
    return (outcome if lockstep.is_leader else reports[0].outcome).unwrap()


def _without_meeting(act: Action, paths: Sequence[Any], otherwise: Action, reads: bool) -> Any:
    targets = [names.translate(path) for path in paths]
    if lockstep.is_leader or (not reads and (_are_mine(targets) or _are_cached(targets))):
        with directly():
            return act(*targets)
    return otherwise(*targets)


def _without_leader(place: str, act: Action, paths: Sequence[Any], otherwise: Action, reads: bool) -> Any:
    """Rank 0 has no need of it, but a host with files of its own may: it may lack a data set that rank 0 has."""
    targets = [names.translate(path) for path in paths]
    performs = not reads and _are_mine(targets)
    outcome = _take_part(act, targets, reads) if performs else None
    lockstep.follow_up(place, _Report(list(map(names.absolute, targets)), None, None if reads else False))
    return outcome.unwrap() if outcome else otherwise(*targets)


def _take_part(action: Action, targets: list[Any], reads: bool) -> Outcome:
    if not reads:
        for target in targets:
            names.drop_shadow(names.absolute(target))
    with directly():
        return Outcome.of(action, *targets)


def _adopt(paths: Sequence[Any], own: list[str], leaders: list[str]) -> list[Any]:
    if not lockstep.is_leader:
        for ours, theirs in zip(own, leaders, strict=False):
            if not names.is_private(names.translate(ours)):
                names.learn(ours, theirs)
    return [names.translate(path) for path in paths]


def _differing(everyones: list[list[str]]) -> list[str]:
    """One rank's name for a file may later be the real name of another, so reading these takes rank 0's word."""
    return [each[0] for each in zip(*everyones, strict=False) if len(set(map(os.path.basename, each))) > 1]


def overhear(report: Any) -> None:
    """Ranks that were absent hear it too, so all agree on which reads take a meeting."""
    if isinstance(report, _Report):
        names.unsettled.update(report.differing)
        if report.is_even is not None and storage.has_several_hosts:
            (names.uneven.difference_update if report.is_even else names.uneven.update)(report.names)


def _are_mine(targets: list[Any], mounts: Sequence[tuple[storage.Mount, ...]] = ()) -> bool:
    # A list, since every rank must take part in every probe.
    verdicts = [storage.is_mine(names.absolute(each), mounts[i] if mounts else ()) for i, each in enumerate(targets)]
    return all(verdicts) if verdicts else lockstep.is_leader


def _are_cached(targets: list[Any]) -> bool:
    """A library that we don't know may fill its cache from a thread or inside a model, and read it back from C."""
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "")
    is_cached = bool(targets) and all(names.absolute(target).startswith(cache) for target in targets)
    return is_cached and bool(callers.calling_library())


def _part_if_failed(what: str, reports: dict[int, _Report]) -> None:
    """A rank that could not write its copy might later read an old one."""
    for rank, (_, outcome, *_) in reports.items():
        if outcome and outcome.error and not isinstance(outcome.error, FileExistsError | FileNotFoundError):
            reason = f"{what} has failed on rank {rank} alone, with {type(outcome.error).__name__}: {outcome.error}"
            lockstep.give_up(reason.rstrip("."))
            return
