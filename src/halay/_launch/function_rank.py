"""The program that each rank of `halay.run` runs."""

import mmap
import os
import pickle
import sys

import cloudpickle

from halay._launch.environment import CALL_VARIABLE


def main() -> None:
    call, result = map(int, os.environ.pop(CALL_VARIABLE).split(","))
    os.set_inheritable(result, False)
    # The ranks share the descriptor's position, but each has its own in a mapping.
    with mmap.mmap(call, 0, access=mmap.ACCESS_READ) as pickles:
        path = pickle.load(pickles)
        sys.path[:] = path + [folder for folder in sys.path if folder not in path]
        function, args, kwargs = pickle.load(pickles)
    os.close(call)
    pickled = cloudpickle.dumps(function(*args, **kwargs))
    with open(result, "wb") as file:
        file.write(pickled)


if __name__ == "__main__":
    main()
