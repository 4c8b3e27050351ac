"""The program that each rank of `halay.run` runs."""

import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

from halay._launch.environment import CALL_VARIABLE


def main() -> None:
    call, result = map(int, os.environ.pop(CALL_VARIABLE).split(","))
    os.set_inheritable(result, False)
    # The ranks share the descriptor's position, but each has its own in a mapping.
    with mmap.mmap(call, 0, access=mmap.ACCESS_READ) as pickles:
        function, args, kwargs = _load(pickles)
    os.close(call)
    pickled = cloudpickle.dumps(function(*args, **kwargs))
    with open(result, "wb") as file:
        file.write(pickled)


def main_under_mpirun() -> None:
    """The call comes on rank 0's standard input, and the results go back among the output."""
    import base64

    from mpi4py import MPI

    from halay._launch.mpi_output import RESULT_MARK

    output = os.dup(1)
    world = MPI.COMM_WORLD
    function, args, kwargs = _load(io.BytesIO(world.bcast(None if world.rank else sys.stdin.buffer.read())))
    pickled = cloudpickle.dumps(function(*args, **kwargs))
    sys.stdout.flush()
    with open(output, "wb") as file:
        file.write(RESULT_MARK + base64.b64encode(pickled) + b"\n")


def _load(pickles: mmap.mmap | io.BytesIO) -> tuple[Callable[..., object], Any, Any]:
    path = pickle.load(pickles)
    sys.path[:] = path + [folder for folder in sys.path if folder not in path]
    function, args, kwargs = pickle.load(pickles)
    return function, args, kwargs


if __name__ == "__main__":
    main() if CALL_VARIABLE in os.environ else main_under_mpirun()
