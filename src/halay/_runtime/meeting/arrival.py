"""From a process that a launcher started to a rank that knows its place."""

import contextlib
import dataclasses
import hashlib
import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from halay._config import RAY_JOB_VARIABLE, Launcher, Placement, Settings
from halay._control import client
from halay._control.addresses import network_identity, own_addresses
from halay._control.door import Door
from halay._control.messages import peer_process
from halay._control.patience import StartWatch
from halay._control.seating import Card, Seat
from halay._control.server import Rendezvous
from halay._runtime import membership
from halay._runtime.meeting import mpi, pmi, store, usher
from halay._transport import mpi_library

# How often each group of ranks has called init(). It keeps the names of their meetings apart.
_meetings: Counter[tuple[int, ...]] = Counter()


@dataclasses.dataclass
class Arrival:
    # With the rendezvous of this host, and with this rank as that knows it.
    settings: Settings
    placement: Placement
    # The number by which the rendezvous knows each rank. They differ in an elastic job, and if init() was given some
    # of our launcher's ranks.
    known_as: Sequence[int]
    communicator: Any = None
    # Only for a job on several hosts.
    seat: Seat | None = None
    door: Door | None = None  # A leader has one.
    is_aside: bool = False  # A newcomer to an elastic job has its placement, but no peers yet.


def arrive(
    settings: Settings, among: Sequence[int], comm: Any, lasting: contextlib.ExitStack, passing: contextlib.ExitStack
) -> Arrival:
    """`among` or `comm` may name the job's ranks. `lasting` ends with the session, and `passing` with init()."""
    if member := membership.enrol(settings):
        return _arrive_as_worker(settings, member, passing)
    given = settings.placement
    communicator = mpi.open_communicator(settings, comm, among)
    if communicator is not None:
        lasting.callback(_free, communicator)
    members = range(comm.Get_size()) if comm is not None else among or range(given.size)
    is_ours = settings.launcher is Launcher.HALAY
    if comm is None:  # Which ranks a communicator holds is unknown here, and its meeting needs no name.
        _meetings[tuple(among)] += 1
    occasion = f"{list(among)}/{_meetings[tuple(among)]}"
    key = job_key(settings)
    name = f"{key}/{occasion}"

    seat = door = None
    is_one_host = given.local_size == given.size and settings.launcher is not Launcher.NONE
    # An usher knows of ranks that have failed before init(), so it is asked even on one host.
    needs_no_seat = is_one_host and comm is None and (is_ours or key) and settings.launcher is not Launcher.RAY
    if len(members) == 1 or needs_no_seat:
        rank = members.index(given.rank) if len(members) > 1 else 0
        placement = Placement(rank, len(members), rank, len(members), 0, 1, given.hostname)
    else:
        door = None if is_one_host else passing.enter_context(Door())
        settings, seat = _take_seat(settings, among, communicator, door, occasion)
        placement, name = seat.placement, seat.meeting
    if not is_ours:
        members = range(placement.size)
        settings = _host_rendezvous(settings, placement, name, seat.host if seat else 0, lasting)
    if seat is None or seat.host_count == 1:
        return Arrival(settings, placement, members, communicator)
    return Arrival(settings, placement, members, communicator, seat, door)


def arrive_through(
    meeting_place: Any,
    settings: Settings,
    ranks: Sequence[int],
    watch: StartWatch,
    check: Callable[[], object],
    passing: contextlib.ExitStack,
) -> Arrival:
    """Meet `ranks` through a torch store, whatever started them. No port is opened unless they span hosts.

    They connect only once, so the rendezvous ends with `passing` too.
    """
    rank = settings.placement.rank
    if len(ranks) == 1:
        alone = Placement(hostname=settings.placement.hostname)
        return Arrival(dataclasses.replace(settings, placement=alone), alone, [0])
    seat, door = store.take_seat(meeting_place, rank, ranks, _make_card(settings, None), watch, check), None
    if seat.host_count > 1:
        door = passing.enter_context(Door())
        seat = store.take_seat(meeting_place, rank, ranks, _make_card(settings, door), watch, check)
    settings = _host_rendezvous(settings, seat.placement, seat.meeting, seat.host, passing)
    return Arrival(settings, seat.placement, range(len(ranks)), None, seat if door else None, door)


def _arrive_as_worker(settings: Settings, member: membership.Membership, passing: contextlib.ExitStack) -> Arrival:
    """No port is opened unless the roster asks for one, so a job on one host has none."""
    door = None

    def make_card(needs_door: bool) -> Card:
        nonlocal door
        if needs_door and door is None:
            door = passing.enter_context(Door())
        return _make_card(settings, door)

    seat = member.take_seat(make_card)
    if isinstance(seat, Placement):
        return Arrival(dataclasses.replace(settings, device_backends={}), seat, (), is_aside=True)
    spanning = seat if seat.host_count > 1 else None
    return Arrival(member.as_worker(settings), seat.placement, member.workers, None, spanning, door)


def _make_card(settings: Settings, door: Door | None) -> Card:
    network = network_identity()
    host = settings.rendezvous or f"{network}/{settings.placement.hostname}"
    addresses = own_addresses(settings.interfaces) if door else []
    return Card(host, settings.placement.hostname, network, door.port if door else 0, addresses)


def _take_seat(
    settings: Settings, among: Sequence[int], communicator: Any, door: Door | None, occasion: str
) -> tuple[Settings, Seat]:
    card = _make_card(settings, door)
    if settings.launcher is Launcher.HALAY:
        return settings, client.meet_at_hub(settings, among, card)
    if settings.launcher is Launcher.RAY:
        return settings, usher.take_seat(settings, among, card)
    if communicator is not None:
        return settings, mpi.take_seat(settings, communicator, card)
    if settings.launcher is Launcher.MPICH and pmi.is_offered(settings):
        return pmi.take_seat(settings, among, card, occasion)
    if settings.launcher is Launcher.TORCHRUN:
        from halay._runtime.meeting import torchrun

        return settings, torchrun.take_seat(settings, among or range(settings.placement.size), card)
    if settings.launcher is not Launcher.SRUN:
        raise RuntimeError(f"Under this {settings.launcher.value}, the ranks need mpi4py to meet. Install it.")
    from halay._runtime.meeting import srun

    settings = dataclasses.replace(settings, secret=settings.secret or srun.read_secret(settings.secret_file))
    return settings, srun.take_seat(settings, among, card, f"{job_key(settings)}/{occasion}")


def _host_rendezvous(
    settings: Settings, placement: Placement, meeting: str, host: int, lasting: contextlib.ExitStack
) -> Settings:
    """With no agent, the first rank of each host holds the rendezvous."""
    secret = _digest(f"secret/{settings.secret}/{meeting}")
    name = f"halay-{_digest(f'name/{os.geteuid()}/{meeting}/{host}')[:24]}"
    settings = dataclasses.replace(settings, placement=placement, secret=secret, rendezvous=None)
    if placement.local_size == 1:
        return settings
    settings = dataclasses.replace(settings, rendezvous=name)
    if placement.local_rank == 0:
        lasting.enter_context(contextlib.closing(rendezvous := Rendezvous(secret, name=name)))
        rendezvous.start()
    else:
        client.await_rendezvous(settings)
    return settings


def job_key(settings: Settings) -> str:
    """What the ranks of this job have in common with no other job on this host. Empty if there is nothing."""

    def joined(*names: str) -> str:
        return "/".join(filter(None, map(settings.launcher_variables.get, names)))

    if settings.launcher is Launcher.RAY:
        return joined(RAY_JOB_VARIABLE)
    if settings.launcher is Launcher.SRUN:
        return joined("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")
    if settings.launcher is Launcher.TORCHRUN:
        return joined("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    if settings.launcher not in (Launcher.OPEN_MPI, Launcher.MPICH):
        return ""
    if random_key := joined("OMPI_MCA_orte_precondition_transports"):
        return random_key
    # The rest stem from the launcher's process id.
    with contextlib.suppress(OSError, ValueError):
        key = joined("PMIX_NAMESPACE", "PMI_PORT")
        if not key:
            with socket.socket(fileno=os.dup(int(joined("PMI_FD")))) as to_launcher:
                key = str(peer_process(to_launcher) or "")
        return key and f"{key}/{os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _free(communicator: Any) -> None:
    if not mpi_library.load().Is_finalized():
        communicator.Free()
