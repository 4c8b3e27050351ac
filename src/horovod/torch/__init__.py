from halay.torch import *  # noqa: F403
from halay.torch import __all__ as __all__

# Scripts reach these with no import, as in `hvd.mpi_ops.Sum`.
from horovod.torch import compression, functions, mpi_ops, optimizer, sync_batch_norm  # noqa: F401
