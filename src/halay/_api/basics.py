"""The part of Horovod's API that involves no tensor. Every binding re-exports all of it."""

import importlib.util
import operator
import os
import sys

from halay._errors import HorovodInternalError, MismatchError
from halay._request import ReduceOp
from halay._runtime import current
from halay._runtime.current import require_session
from halay._runtime.lifecycle import init, is_initialized, shutdown
from halay._runtime.process_sets import ProcessSet, add_process_set, engine_of, global_process_set, remove_process_set
from halay._transport import mpi_library
from halay._transport.installed import has_backend

__all__ = [
    "Adasum", "Average", "HorovodInternalError", "Max", "Min", "MismatchError", "ProcessSet", "Product", "Sum",
    "add_process_set", "barrier", "ccl_built", "cross_rank", "cross_size", "cuda_built", "ddl_built",
    "global_process_set", "gloo_built", "gloo_enabled", "init", "is_homogeneous", "is_initialized", "join",
    "local_rank", "local_size", "mpi_built", "mpi_enabled", "mpi_threads_supported", "nccl_built", "rank",
    "remove_process_set", "rocm_built", "shutdown", "size", "start_timeline", "stop_timeline",
]  # fmt: skip

# Plain numbers, as in Horovod: scripts save them, and neither YAML nor torch.load takes an enum.
Average: int = ReduceOp.Average.value
Sum: int = ReduceOp.Sum.value
Adasum: int = ReduceOp.Adasum.value
Min: int = ReduceOp.Min.value
Max: int = ReduceOp.Max.value
Product: int = ReduceOp.Product.value


def rank() -> int:
    """This process's number in the job, from 0."""
    return require_session().placement.rank


def size() -> int:
    """The number of processes in the job."""
    return require_session().placement.size


def local_rank() -> int:
    """This process's number on its host, from 0."""
    return require_session().placement.local_rank


def local_size() -> int:
    """The number of the job's processes on this host."""
    return require_session().placement.local_size


def cross_rank() -> int:
    """This process's number among those with the same local rank."""
    return require_session().placement.cross_rank


def cross_size() -> int:
    """The number of hosts that have a process with this local rank."""
    return require_session().placement.cross_size


def is_homogeneous() -> bool:
    """Whether every host runs the same number of ranks."""
    return require_session().is_homogeneous


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of the set has called it."""
    engine_of(process_set).barrier()


def join(device: int = -1) -> int:
    """Say that this rank has run out of data, and wait until every rank has. Returns the last to do so.

    Meanwhile this rank adds nothing to the others' allreduces. If those are on GPUs, `device` is the number of this
    rank's. It defaults to the one that the rank has used.
    """
    return engine_of(global_process_set).join(operator.index(device))


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """Write the calls of all ranks to a trace on rank 0's host, in place of any that is being written.

    Rank 0's arguments count. Every rank must make the first call, unless HOROVOD_TIMELINE is set, as to DYNAMIC.
    """
    from halay._runtime import timing

    session, path = current.require_member(), os.fsdecode(file_path)
    if not path or "\0" in path:
        raise ValueError(f"start_timeline() needs the name of a file, not {file_path!r}.")
    if not timing.has_timeline():
        session.begin_timing("start_timeline(), which every rank must call unless HOROVOD_TIMELINE=DYNAMIC", True)
    timing.start(path, bool(mark_cycles))


def stop_timeline() -> None:
    """End the timeline, if there is one. On rank 0 it returns once the calls of all ranks are written."""
    from halay._runtime import timing

    current.require_member()
    timing.stop()


def mpi_built() -> bool:
    """Whether mpi4py is installed."""
    return mpi_library.is_installed()


def mpi_enabled() -> bool:
    """Whether this job runs on MPI."""
    return current.session is not None and current.session.uses_mpi


def mpi_threads_supported() -> bool:
    """Whether this job runs on an MPI that the script may call too, from any thread."""
    return mpi_enabled() and mpi_library.has_threads()


def gloo_built() -> bool:
    """Whether PyTorch is installed, whose Gloo carries data between hosts."""
    return importlib.util.find_spec("torch") is not None


def gloo_enabled() -> bool:
    """Whether Gloo would carry this job's data between hosts."""
    return gloo_built() and not mpi_enabled()


def nccl_built() -> bool:
    """Whether PyTorch is installed with NCCL."""
    return has_backend("nccl")


def cuda_built() -> bool:
    """Whether tensors on NVIDIA's GPUs can go through NCCL."""
    return nccl_built() and sys.modules["torch"].version.cuda is not None


def rocm_built() -> bool:
    """Whether tensors on AMD's GPUs can go through RCCL."""
    return nccl_built() and sys.modules["torch"].version.hip is not None


def _is_not_in_use() -> bool:
    """False: Halay has no use for this library."""
    return False


ccl_built = ddl_built = _is_not_in_use
