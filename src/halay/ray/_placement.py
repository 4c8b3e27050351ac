"""Getting room on the cluster, and starting actors in it."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, get_current_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from halay._errors import notice
from halay._launch.queueing import WaitForRoom

_ANY_BUNDLE = -1
_LOOK_SECONDS = 1.0


class Demand(NamedTuple):
    workers: int
    hosts: int | None  # With it, each of this many nodes gets an equal share of the workers.
    cpus: float  # For each worker.
    gpus: float
    uses_current_group: bool

    @property
    def workers_per_bundle(self) -> int:
        return self.workers // self.hosts if self.hosts else 1

    def bundles(self) -> list[dict[str, float]]:
        amounts = {"CPU": self.cpus, "GPU": self.gpus}
        bundle = {name: amount * self.workers_per_bundle for name, amount in amounts.items() if amount}
        return [dict(bundle) for _ in range(self.hosts or self.workers)]

    def __str__(self) -> str:
        nodes = f" on {self.hosts} nodes" if self.hosts else ""
        return f"{self.workers} workers with {self.cpus:g} CPU and {self.gpus:g} GPU each{nodes}"


class Room:
    """A placement group, and the actors in it. `cleanup` ends them."""

    def __init__(self, demand: Demand, seconds: float, cleanup: contextlib.ExitStack) -> None:
        self._demand, self._seconds, self._cleanup = demand, seconds, cleanup
        current = get_current_placement_group() if demand.uses_current_group else None
        self._is_borrowed = current is not None
        self._group = current or self._reserve()

    def start_actor(self, kind: type, *args: object, **options: Any) -> Any:
        """One that takes no resources. In a group of our own it shares the first worker's node, and so its fate."""
        return self._start(kind, args, _ANY_BUNDLE if self._is_borrowed else 0, num_cpus=0, **options)

    def start_workers(self, kind: type) -> list[Any]:
        demand = self._demand
        bundles = [_ANY_BUNDLE if self._is_borrowed else n // demand.workers_per_bundle for n in range(demand.workers)]
        return [self._start(kind, (), bundle, num_cpus=demand.cpus, num_gpus=demand.gpus) for bundle in bundles]

    def first_answers(self, answers: list[Any]) -> list[Any]:
        """One of each worker. In a group of our own they have room, and Ray itself reports any that cannot start."""
        waiting = answers

        def have_all_come(seconds: float) -> bool:
            nonlocal waiting
            come, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=seconds)
            ray.get(come)
            return not waiting

        if not _wait(have_all_come, self._seconds if self._is_borrowed else math.inf, "the workers to start"):
            raise TimeoutError(
                f"After {self._seconds:g} s, {len(waiting)} of {self._demand} have not started in the current "
                f"placement group, whose bundles are {self._group.bundle_specs}. Give it room for them beside what "
                "already runs there, pass use_current_placement_group=False, or raise placement_group_timeout_s."
            )
        return ray.get(answers)

    def _reserve(self) -> PlacementGroup:
        demand = self._demand
        strategy = "STRICT_SPREAD" if demand.hosts else "PACK"
        group: PlacementGroup = ray.util.placement_group(demand.bundles(), strategy=strategy)
        self._cleanup.callback(ray.util.remove_placement_group, group)
        # What no node offers now may still come from the autoscaler, so even that is waited for.
        if not _wait(group.wait, self._seconds, f"Ray to find room for {demand}"):
            raise TimeoutError(
                f"After {self._seconds:g} s, Ray has no room for {demand}. {_describe_cluster()} Ask for less, free or "
                "add nodes, or give an autoscaler more time with placement_group_timeout_s."
            )
        return group

    def _start(self, kind: type, args: tuple[object, ...], bundle: int, **options: Any) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self._group, bundle, placement_group_capture_child_tasks=False)
        actor: Any = ray.remote(kind).options(scheduling_strategy=strategy, **options).remote(*args)
        self._cleanup.callback(ray.kill, actor)
        return actor


def _wait(has_come: Callable[[Any], bool], limit: float, what: str) -> bool:
    wait = WaitForRoom()
    while not has_come(_LOOK_SECONDS):
        if wait.seconds >= limit:
            return False
        if wait.take_notice():
            notice(f"RayExecutor.start() has waited {wait.seconds:.0f} s for {what}. {_describe_cluster()}")
    return True


def _describe_cluster() -> str:
    nodes = sum(node["Alive"] for node in ray.nodes())
    free, total = ray.available_resources(), ray.cluster_resources()
    shares = " and ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name}" for name in ("CPU", "GPU"))
    return f"The cluster has {nodes} node{'s' * (nodes != 1)}, with {shares} free."
