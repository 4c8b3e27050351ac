"""Collectives on pytrees for JAX, and an Optax transformation that averages gradients."""

from halay.jax import _compat  # noqa: F401  # isort: skip (it checks for JAX)

from halay._api.basics import *  # noqa: F403
from halay.jax import elastic as elastic
from halay.jax._collectives import allgather as allgather
from halay.jax._collectives import allreduce as allreduce
from halay.jax._collectives import alltoall as alltoall
from halay.jax._collectives import broadcast as broadcast
from halay.jax._collectives import reducescatter as reducescatter
from halay.jax._compression import Compression as Compression
from halay.jax._job import add_process_set as add_process_set
from halay.jax._job import allgather_object as allgather_object
from halay.jax._job import barrier as barrier
from halay.jax._job import broadcast_object as broadcast_object
from halay.jax._job import init as init
from halay.jax._job import join as join
from halay.jax._job import remove_process_set as remove_process_set
from halay.jax._job import shutdown as shutdown
from halay.jax._optimizer import DistributedOptimizer as DistributedOptimizer
from halay.jax._optimizer import allreduce_gradients as allreduce_gradients
from halay.jax._order import synchronized as synchronized
