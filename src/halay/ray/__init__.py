"""Jobs whose ranks are actors of Ray.

    executor -> placement -> workers: one actor for each rank, in which `_rank` runs the calls
             -> supervisor: one actor, at which the ranks meet, and which knows how each call has ended

The ranks then talk as under srun: through shared memory on a node, and through Gloo between nodes.
"""

try:
    import ray as _ray  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError(
        'halay.ray needs Ray. Run `pip install ".[ray]"` in Halay\'s checkout, or `pip install ray`.', name="ray"
    ) from None

from halay.ray._elastic import ElasticRayExecutor
from halay.ray._executor import RayExecutor
from halay.ray._worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
