"""The program that each rank of `halay.run` runs."""

import base64
import io
import mmap
import os
import sys

import cloudpickle

from halay._launch.environment import CALL_VARIABLE
from halay._launch.pickled_call import load_call


def main() -> None:
    call, result = map(int, os.environ.pop(CALL_VARIABLE).split(","))
    os.set_inheritable(result, False)
    # The ranks share the descriptor's position, but each has its own in a mapping.
    with mmap.mmap(call, 0, access=mmap.ACCESS_READ) as pickles:
        function, args, kwargs = load_call(pickles)
    os.close(call)
    pickled = cloudpickle.dumps(function(*args, **kwargs))
    with open(result, "wb") as file:
        file.write(pickled)


def main_under_mpirun() -> None:
    """The call comes on rank 0's standard input, and the results go back among the output."""
    from halay._launch.mpi_output import CALL_PIECE_BYTES, RESULT_MARK
    from halay._transport.mpi_library import load

    def send(result: bytes) -> None:
        output.write(RESULT_MARK + base64.b64encode(result) + b"\n")
        output.flush()

    def next_piece() -> bytes:
        send(b"")
        return sys.stdin.buffer.read(CALL_PIECE_BYTES)

    with open(os.dup(1), "wb") as output:
        world = load().COMM_WORLD
        call = world.bcast(None if world.rank else b"".join(iter(next_piece, b"")))
        function, args, kwargs = load_call(io.BytesIO(call))
        pickled = cloudpickle.dumps(function(*args, **kwargs))
        sys.stdout.flush()
        send(pickled)


if __name__ == "__main__":
    if CALL_VARIABLE in os.environ:
        main()
    else:
        main_under_mpirun()
