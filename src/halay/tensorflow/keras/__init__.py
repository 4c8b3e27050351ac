"""Horovod's API for `tf.keras`, which is Keras 3 on TensorFlow, or tf_keras with TF_USE_LEGACY_KERAS=1."""

from halay._api.basics import *  # noqa: F403
from halay._keras.api import Api as _Api
from halay.tensorflow._compression import Compression as Compression
from halay.tensorflow.keras import _backend
from halay.tensorflow.keras import callbacks as callbacks
from halay.tensorflow.keras import elastic as elastic
from halay.tensorflow.keras._optimizer import DistributedOptimizer as DistributedOptimizer

_api = _Api(_backend.backend)
PartialDistributedOptimizer = _api.PartialDistributedOptimizer
allgather = _api.allgather
allreduce = _api.allreduce
broadcast = _api.broadcast
broadcast_global_variables = _api.broadcast_global_variables
broadcast_variables = _api.broadcast_variables
load_model = _api.load_model
reducescatter = _api.reducescatter
