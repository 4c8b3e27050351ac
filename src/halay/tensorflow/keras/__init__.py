"""Horovod's API for `tf.keras`, which is Keras 3 on TensorFlow, or tf_keras with TF_USE_LEGACY_KERAS=1."""

# ruff: noqa: F403, F405

from halay._api.basics import *
from halay._keras.api import Api as _Api
from halay.tensorflow._compression import Compression
from halay.tensorflow.keras import _backend, _sync_batch_norm, callbacks, elastic  # noqa: F401  # Registers the layer.
from halay.tensorflow.keras._optimizer import DistributedOptimizer

__all__ = [
    "Adasum", "Average", "Compression", "DistributedOptimizer", "HorovodInternalError", "Max", "Min", "MismatchError",
    "PartialDistributedOptimizer", "ProcessSet", "Product", "Sum", "add_process_set", "allgather", "allreduce",
    "barrier", "broadcast", "broadcast_global_variables", "broadcast_variables", "callbacks", "ccl_built", "cross_rank",
    "cross_size", "cuda_built", "ddl_built", "elastic", "global_process_set", "gloo_built", "gloo_enabled", "init",
    "is_homogeneous", "is_initialized", "join", "load_model", "local_rank", "local_size", "mpi_built", "mpi_enabled",
    "mpi_threads_supported", "nccl_built", "rank", "reducescatter", "remove_process_set", "rocm_built", "shutdown",
    "size", "start_timeline", "stop_timeline",
]  # fmt: skip

_api = _Api(_backend.backend, __name__)
PartialDistributedOptimizer = _api.PartialDistributedOptimizer
allgather = _api.allgather
allreduce = _api.allreduce
broadcast = _api.broadcast
broadcast_global_variables = _api.broadcast_global_variables
broadcast_variables = _api.broadcast_variables
load_model = _api.load_model
reducescatter = _api.reducescatter
