"""`RayExecutor`: Horovod's signatures, and the checks of their arguments."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from halay.ray._crew import Crew, Work
from halay.ray._elastic import refuse
from halay.ray._placement import Demand
from halay.ray._settings import MiniSettings, variables_for

Result = TypeVar("Result")
Callbacks = Sequence[Callable[..., Any]] | None


class RayExecutor:
    """A job whose ranks are Ray actors, which live from `start()` to `shutdown()` and run any number of calls.

    Give `num_workers`, which are packed on few nodes, or `num_hosts` nodes with `num_workers_per_host` each. Inside a
    placement group the workers go into that, unless `use_current_placement_group` is false. The arguments from
    `min_workers` on belong to elastic jobs, which are refused.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Collection[str] | None = None,
    ) -> MiniSettings:
        """`init()` waits `timeout_s` for the other workers, and `start()` `placement_group_timeout_s` for resources.

        `nics` are the interfaces to use between nodes. Nothing logs in by SSH, so its key is neither read nor written.
        """
        return MiniSettings(
            nics=nics,
            ssh_identity_file=ssh_identity_file,
            timeout_s=timeout_s,
            placement_group_timeout_s=placement_group_timeout_s,
        )

    def __init__(
        self,
        settings: MiniSettings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: int = 600,
        override_discovery: bool = True,
    ) -> None:
        if min_workers is not None or max_workers:
            refuse("max_workers" if min_workers is None else "min_workers")
        if gpus_per_worker and not use_gpu:
            raise ValueError(f"gpus_per_worker is {gpus_per_worker}, but use_gpu is False. Pass use_gpu=True too.")
        if use_gpu and gpus_per_worker is not None and gpus_per_worker <= 0:
            raise ValueError(f"With use_gpu=True, gpus_per_worker must be above 0, not {gpus_per_worker}.")
        if (num_workers is None) == (num_hosts is None):
            raise ValueError("Give either num_workers, or num_hosts with num_workers_per_host.")
        if num_hosts is None:
            size = _count("num_workers", num_workers)
        else:
            size = _count("num_hosts", num_hosts) * _count("num_workers_per_host", num_workers_per_host)
        gpus = gpus_per_worker or int(use_gpu)
        self.settings = settings
        self._demand = Demand(size, num_hosts and int(num_hosts), cpus_per_worker, gpus, use_current_placement_group)
        self._crew: Crew | None = None

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Start the workers, set `extra_env_vars` in each, and make an `executable_cls` there, which may call `init()`.

        It raises `TimeoutError` if the cluster has no room. After any error, no worker is left.
        """
        if self._crew is not None:
            raise RuntimeError("This RayExecutor has been started already. Call shutdown() first.")
        variables = variables_for(self.settings, extra_env_vars or {})
        self._crew = Crew(self._demand, self.settings.placement_group_timeout_s, variables)
        try:
            self._crew.call(lambda worker: worker.start_executable(executable_cls, executable_args, executable_kwargs))
        except BaseException:
            self.shutdown()
            raise

    def execute(self, fn: Callable[[Any], Result], callbacks: Callbacks = None) -> list[Result]:
        """Call `fn(executable)` on every worker, and return the results in rank order.

        If a worker fails, its peers' collectives raise, and so does this call, with that worker's error.
        """
        _warn_of(callbacks)
        return self._require_crew().call(lambda worker: worker.execute(fn))

    def run(
        self,
        fn: Callable[..., Result],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks = None,
    ) -> list[Result]:
        """As `execute`, for `fn(*args, **kwargs)`."""
        _warn_of(callbacks)
        return self._require_crew().call(_bind(fn, args, kwargs))

    def run_remote(
        self, fn: Callable[..., Any], args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> list[Any]:
        """As `run`, but it returns at once, with an `ObjectRef` for each rank's result."""
        return self._require_crew().submit(_bind(fn, args, kwargs))[0]

    def execute_single(self, fn: Callable[[Any], Result]) -> Result:
        """Call `fn(executable)` on rank 0 alone."""
        result: Result = self._require_crew().call_first(fn)
        return result

    def shutdown(self) -> None:
        """End the workers, whatever they are doing, and free their resources. `start()` may be called again."""
        crew, self._crew = self._crew, None
        if crew is not None:
            crew.disband()

    def _require_crew(self) -> Crew:
        if self._crew is None:
            raise RuntimeError("This RayExecutor has no workers. Call start() first.")
        return self._crew


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__float__") or value < 1 or value != int(value):  # Ray counts its resources in floats.
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return int(value)


def _bind(fn: Callable[..., object], args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Work:
    return lambda _: fn(*(() if args is None else args), **kwargs or {})


def _warn_of(callbacks: Callbacks) -> None:
    if callbacks:
        warnings.warn("callbacks are never called: as in Horovod, only elastic jobs have them.", stacklevel=3)
