"""The actor that is one rank."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from halay._config import RAY_JOB_VARIABLE, RENDEZVOUS_VARIABLE, Placement
from halay.ray import ray_logger
from halay.ray._supervisor import Renewal

# Ray itself may have been started by a launcher that init() would take for the nearer one.
_OUTER_VARIABLES = (RENDEZVOUS_VARIABLE, "TORCHELASTIC_USE_AGENT_STORE")


class BaseHorovodWorker:
    """The base of each worker of a `RayExecutor`. On its own it is an actor that runs functions, and no rank."""

    executable: Any = None

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        if RAY_JOB_VARIABLE not in os.environ:  # As the base of an executable, it must leave the worker's rank alone.
            self.update_env_vars(
                {"HOROVOD_HOSTNAME": self.node_id(), "HOROVOD_RANK": world_rank, "HOROVOD_SIZE": world_size}
            )

    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def hostname(self) -> str:
        return socket.gethostname()

    def get_gpu_ids(self) -> Sequence[int | str]:
        """The GPUs that Ray has reserved for this worker."""
        gpus: Sequence[int | str] = ray.get_gpu_ids()
        return gpus

    def update_env_vars(self, env_vars: Mapping[str, object]) -> None:
        for name, value in env_vars.items():
            os.environ[name] = str(value)

    def env_vars(self) -> dict[str, str]:
        return os.environ.copy()

    def start_executable(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Make the object that `execute` hands to its function."""
        if executable_cls is not None:
            self.executable = executable_cls(*executable_args or (), **executable_kwargs or {})

    def execute(self, func: Callable[[Any], Any]) -> Any:
        return func(self.executable)

    def set_queue(self, queue: Any) -> None:
        ray_logger.configure(queue)


class Whereabouts(NamedTuple):
    node: str
    hostname: str
    gpus: Sequence[int | str]


class Worker(BaseHorovodWorker):
    def locate(self) -> Whereabouts:
        return Whereabouts(self.node_id(), self.hostname(), self.get_gpu_ids())

    def join(self, placement: Placement, variables: Mapping[str, str], supervisor: Any) -> None:
        for name in _OUTER_VARIABLES:
            os.environ.pop(name, None)
        self.update_env_vars({**variables, **placement.as_environment()})
        from halay.ray._rank import Rank  # The runtime reads the variables when it is imported.

        self._rank = Rank(placement, self.node_id(), supervisor)

    def take_part(self, number: int, renewal: Renewal, wrapped: list[Any]) -> tuple[object, bool]:
        """Ray leaves a reference in a list alone. So a failure to unpickle the work is this rank's, like any other."""
        return self._rank.run(number, renewal, lambda: ray.get(wrapped[0])(self))
