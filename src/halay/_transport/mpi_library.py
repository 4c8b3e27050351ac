"""Loads, starts and ends the MPI that belongs to this process's launcher."""

import atexit
import ctypes
import importlib.util
import os
import sys
from typing import Any

from halay._config import Launcher, find_launcher, read_settings
from halay._transport import exit_status
from halay._transport.mpi_interfaces import avoid_bridges

_FIX = "Install it with `pip install mpi4py`, or build it for your MPI with `pip install --no-binary mpi4py mpi4py`."

_user: int | None = None  # The process that uses MPI. A forked child must leave it alone.
_is_ours = False
_abandoned: list[object] = []


class MpiUnavailableError(ImportError):
    """mpi4py is missing, or doesn't fit the launcher."""


def is_installed() -> bool:
    return sys.modules.get("mpi4py") is not None or importlib.util.find_spec("mpi4py") is not None


def load() -> Any:
    """`mpi4py.MPI`, initialised. The first call waits for every process of the job."""
    global _user, _is_ours
    if _user is not None:
        return sys.modules["mpi4py.MPI"]
    launcher = find_launcher()
    mpi = _import(launcher)
    library = mpi.Get_library_version().strip("\0").partition("\n")[0].partition(",")[0]
    if launcher in (Launcher.OPEN_MPI, Launcher.MPICH) and not mpi.Is_initialized():
        is_open_mpi = "Open MPI" in library or "Spectrum" in library
        if is_open_mpi != (launcher is Launcher.OPEN_MPI):
            raise MpiUnavailableError(f"The job was started by {launcher.value}, but mpi4py uses {library}. {_FIX}")
    if not mpi.Is_initialized():
        if launcher is Launcher.OPEN_MPI and (placement := read_settings().placement).local_size != placement.size:
            avoid_bridges()
        _start(mpi)
        _is_ours = True
    exit_status.watch()
    _user = os.getpid()
    return mpi


def has_threads() -> bool:
    return bool(load().Query_thread() == load().THREAD_MULTIPLE)


def abandon(operations: object) -> None:
    """Keep unfinished operations alive. MPI cannot be ended in good order after that."""
    _abandoned.append(operations)


def _start(mpi: Any) -> None:
    """mpi4py would hold the GIL while it waits, and then no thread could report a rank that never comes."""
    level = getattr(mpi, f"THREAD_{sys.modules['mpi4py'].rc.thread_level.upper()}")
    if code := ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int())):
        raise RuntimeError(f"MPI did not start: error {code}")
    for communicator in (mpi.COMM_SELF, mpi.COMM_WORLD):
        communicator.Set_errhandler(mpi.ERRORS_RETURN)


def _import(launcher: Launcher) -> Any:
    if "mpi4py.MPI" in sys.modules:
        return sys.modules["mpi4py.MPI"]
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        # A wheel serves both families, and would take whichever library it finds first.
        if launcher in (Launcher.OPEN_MPI, Launcher.MPICH) and "MPI4PY_LIBMPI" not in os.environ:
            os.environ.setdefault("MPI4PY_MPIABI", "openmpi" if launcher is Launcher.OPEN_MPI else "mpich")
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise MpiUnavailableError(
            f"To use MPI between hosts, Halay needs mpi4py, which does not load: {reason}. {_FIX}"
        ) from error
    return MPI


@atexit.register  # On import, so that it runs after the session's end.
def _finish() -> None:
    if _user != os.getpid() or sys.modules["mpi4py.MPI"].Is_finalized():
        return
    # Finalize waits for every rank. After a failure the launcher should end them instead.
    if status := exit_status.status() or int(bool(_abandoned)):
        exit_status.prepare_to_abort()
        # Open MPI takes the exit itself as the sign, and is quieter that way.
        if not _is_ours or find_launcher() is not Launcher.OPEN_MPI:
            importlib.import_module("mpi4py.run").set_abort_status(status)
    elif _is_ours:
        sys.modules["mpi4py.MPI"].Finalize()
