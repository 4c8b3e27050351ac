"""Seats through MPI, and the communicators that scripts pass in."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from halay._config import THREAD_NAME, Launcher, Settings
from halay._control.patience import TICK_SECONDS, StartWatch
from halay._control.seating import Card, Seat, arrange
from halay._errors import HorovodInternalError, notice
from halay._runtime.meeting import pmi
from halay._transport import mpi_library

_HINT = (
    ". If all have, MPI cannot connect the hosts: name their network with horovodrun's --network-interface or to mpirun"
)


def is_communicator(value: object) -> bool:
    return any(kind.__name__ == "Comm" and kind.__module__ == "mpi4py.MPI" for kind in type(value).__mro__)


def open_communicator(settings: Settings, given: Any, among: Sequence[int]) -> Any:
    """A communicator of our own for the job, or None if the job goes without MPI."""
    is_needed = given is not None or settings.placement.local_size != settings.placement.size
    is_mpi_launch = settings.launcher in (Launcher.OPEN_MPI, Launcher.MPICH)
    if given is None and not settings.uses_mpi and not (is_mpi_launch and is_needed):
        return None
    with _watched(settings):
        try:
            mpi = mpi_library.load()
            _check_world(mpi, settings)
        except mpi_library.MpiUnavailableError as error:
            if given is None and settings.launcher is Launcher.MPICH and pmi.is_offered(settings):
                is_news = is_needed and settings.uses_mpi and settings.placement.rank == 0
                pmi.sign_on(settings, f"using Gloo between hosts. {error}" if is_news else "")
            elif is_needed:
                raise
            return None
        if given is None:
            return subset(mpi.COMM_WORLD, among) if among else mpi.COMM_WORLD.Dup()
        if given == mpi.COMM_NULL or given.Is_inter():
            raise ValueError("init(comm=...) needs a communicator that this process is in, and not one between groups.")
        return given.Dup()


def take_seat(settings: Settings, communicator: Any, card: Card) -> Seat:
    with _watched(settings):
        cards = communicator.gather(card._asdict())
        return Seat.from_json(communicator.scatter(cards and arrange(cards)))


@contextlib.contextmanager
def _watched(settings: Settings) -> Iterator[None]:
    """MPI's waits have no end and cannot be interrupted, so at the start time-out the process has to go."""
    watch, done = StartWatch(settings, "init()"), threading.Event()

    def keep_watch() -> None:
        try:
            while not done.wait(TICK_SECONDS):
                if watch.is_due():
                    watch.complain("MPI's other processes", _HINT)
        except HorovodInternalError as error:
            notice(str(error))
            os._exit(1)

    thread = threading.Thread(target=keep_watch, name=THREAD_NAME, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def subset(communicator: Any, ranks: Sequence[int]) -> Any:
    """Only these ranks call it."""
    whole = communicator.Get_group()
    part = whole.Incl(list(ranks))
    try:
        return communicator.Create_group(part)
    finally:
        part.Free()
        whole.Free()


def ranks_within(communicator: Any, part: Any) -> list[int]:
    """The ranks in `communicator` of the members of `part`."""
    inner, outer = part.Get_group(), communicator.Get_group()
    ranks: list[int] = type(inner).Translate_ranks(inner, list(range(part.Get_size())), outer)
    inner.Free()
    outer.Free()
    if min(ranks) < 0:
        raise ValueError("A ProcessSet's communicator holds processes that are not in the job. Split the job's own.")
    return ranks


def _check_world(mpi: Any, settings: Settings) -> None:
    """Where MPI doesn't know the launcher, each process takes itself for the whole world."""
    world = mpi.COMM_WORLD.Get_size()
    if settings.launcher is not Launcher.NONE and world != settings.placement.size:
        fix = {
            Launcher.HALAY: "Add --mpi",
            Launcher.SRUN: "Give srun the right --mpi=...",
            Launcher.TORCHRUN: "Give init() a list of ranks, or start the job with mpirun",
            Launcher.RAY: "Give init() a list of ranks",
        }.get(settings.launcher, "Use the mpirun of the MPI that mpi4py uses")
        raise mpi_library.MpiUnavailableError(
            f"{settings.launcher.value} started {settings.placement.size} ranks, but MPI counts {world}. {fix}."
        )
