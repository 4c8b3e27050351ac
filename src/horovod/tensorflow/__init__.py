import typing as _typing

# Scripts reach these with no import, as in `hvd.mpi_ops.Sum`.
from horovod.tensorflow import compression, functions, mpi_ops  # noqa: F401

if _typing.TYPE_CHECKING:
    from halay.tensorflow import *  # noqa: F403
else:
    from halay.tensorflow import __all__, __getattr__  # noqa: F401

    globals().update((name, value) for name, value in vars(mpi_ops).items() if name in __all__)
