"""Horovod's TensorFlow API."""

from halay.tensorflow import _compat  # noqa: F401  # isort: skip (it checks for TensorFlow)

from halay._importing import without_collections as _without_collections

with _without_collections():
    from halay._api.basics import *  # noqa: F403
    from halay.tensorflow import elastic as elastic
    from halay.tensorflow._collectives import allgather as allgather
    from halay.tensorflow._collectives import allreduce as allreduce
    from halay.tensorflow._collectives import alltoall as alltoall
    from halay.tensorflow._collectives import barrier as barrier
    from halay.tensorflow._collectives import broadcast as broadcast
    from halay.tensorflow._collectives import grouped_allgather as grouped_allgather
    from halay.tensorflow._collectives import grouped_allreduce as grouped_allreduce
    from halay.tensorflow._collectives import grouped_reducescatter as grouped_reducescatter
    from halay.tensorflow._collectives import join as join  # type: ignore[assignment]
    from halay.tensorflow._collectives import local_rank_op as local_rank_op
    from halay.tensorflow._collectives import local_size_op as local_size_op
    from halay.tensorflow._collectives import process_set_included_op as process_set_included_op
    from halay.tensorflow._collectives import rank_op as rank_op
    from halay.tensorflow._collectives import reducescatter as reducescatter
    from halay.tensorflow._collectives import size_op as size_op
    from halay.tensorflow._compression import Compression as Compression
    from halay.tensorflow._objects import allgather_object as allgather_object
    from halay.tensorflow._objects import broadcast_object as broadcast_object
    from halay.tensorflow._objects import broadcast_object_fn as broadcast_object_fn
    from halay.tensorflow._optimizer import DistributedOptimizer as DistributedOptimizer
    from halay.tensorflow._tape import DistributedGradientTape as DistributedGradientTape
    from halay.tensorflow._tape import PartialDistributedGradientTape as PartialDistributedGradientTape
    from halay.tensorflow._variables import BroadcastGlobalVariablesHook as BroadcastGlobalVariablesHook
    from halay.tensorflow._variables import broadcast_ as broadcast_
    from halay.tensorflow._variables import broadcast_global_variables as broadcast_global_variables
    from halay.tensorflow._variables import broadcast_variables as broadcast_variables


def __getattr__(name: str) -> object:
    """The layer loads on first use, because loading it chooses a Keras."""
    if name == "SyncBatchNormalization":
        from halay.tensorflow.keras._sync_batch_norm import SyncBatchNormalization

        return SyncBatchNormalization
    raise AttributeError(f"module 'halay.tensorflow' has no attribute {name!r}")
