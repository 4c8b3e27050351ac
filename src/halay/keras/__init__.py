"""Horovod's Keras API, for Keras 3 on TensorFlow, PyTorch or JAX, and for tf_keras with TF_USE_LEGACY_KERAS=1."""

from halay._api.basics import *  # noqa: F403
from halay._keras.api import Api as _Api
from halay.keras import _backend
from halay.keras import callbacks as callbacks
from halay.keras import elastic as elastic
from halay.keras._optimizer import DistributedOptimizer as DistributedOptimizer

Compression = _backend.backend.collectives.Compression
if _backend.backend.collectives.__name__ == "halay.jax":  # These must wait for the computations in flight.
    from halay.jax import add_process_set, barrier, init, join, remove_process_set, shutdown  # noqa: F401

_api = _Api(_backend.backend)
PartialDistributedOptimizer = _api.PartialDistributedOptimizer
allgather = _api.allgather
allreduce = _api.allreduce
broadcast = _api.broadcast
broadcast_global_variables = _api.broadcast_global_variables
broadcast_variables = _api.broadcast_variables
load_model = _api.load_model
reducescatter = _api.reducescatter
