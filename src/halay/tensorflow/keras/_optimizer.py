from typing import Any

from halay._api.compression import Compressor, NoneCompressor
from halay._api.gradient_options import check_reduction
from halay._keras.api import distribute
from halay._request import ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.tensorflow.keras._backend import backend


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = ReduceOp.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make a Keras optimizer apply gradients reduced over the ranks, and return it.

    With `backward_passes_per_step`, gradients are added up locally, and reduced and applied that seldom.
    `average_aggregated_gradients` then divides them by that number.
    """
    reduction = check_reduction(
        op, gradient_predivide_factor, compression, sparse_as_dense, process_set, num_groups, groups
    )
    return distribute(
        backend, optimizer, reduction, backward_passes_per_step, average_aggregated_gradients, scale_local_gradients
    )
