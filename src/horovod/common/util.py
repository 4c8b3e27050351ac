"""What scripts ask about the installation before they choose a binding. The arguments change nothing."""

from halay._api import basics as _basics

__all__ = ["ccl_built", "ddl_built", "gloo_built", "gpu_available", "mpi_built", "nccl_built"]


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether tensors on GPUs can go through NCCL, which is the same for every framework."""
    return _basics.nccl_built()


def mpi_built(verbose: bool = False) -> bool:
    return _basics.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    return _basics.gloo_built()


def nccl_built(verbose: bool = False) -> bool:
    return _basics.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    return _basics.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    return _basics.ccl_built()
