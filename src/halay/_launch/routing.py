"""Which hosts a job runs on, and how each is reached."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from halay._config import Placement, Settings
from halay._launch.elastic.terms import is_elastic, read_terms
from halay._launch.heartbeat import SILENCE_VARIABLE, allowed_silence
from halay._launch.hostfile import read_hostfile
from halay._launch.hosts import Host, Seating, is_loopback_name, is_this_machine, needs_no_login, parse_hosts, place
from halay._launch.job import Destination, LaunchError, Route, Share, Way, list_hosts
from halay._launch.schedulers import Allocation, read_allocation

EXAMPLE = "as in: horovodrun -np 2 python train.py"
# How long a host may take to answer. A busy controller makes srun wait for a while.
_START_SECONDS = {Way.SSH: 30.0, Way.SRUN: 120.0}


class Layout(NamedTuple):
    placements: list[Placement]
    route: Route | None = None
    doubt: str = ""


def lay_out(flags: Mapping[str, Any], environment: Mapping[str, str], settings: Settings) -> Layout:
    """Only Slurm's controller may be asked, and not for a dry run."""
    if is_elastic(flags):
        return _lay_out_elastic(flags, environment, settings)
    size = flags.get("--num-proc")
    listed = _listed_hosts(flags)
    if _stays_here(listed, size, environment):
        return Layout(_placements(place(listed or [Host("localhost", size or 1)], size), flags))
    allocation = read_allocation(environment)
    scheduler = allocation.scheduler if allocation else None
    way = _way_to(allocation, environment)
    hosts = _choose_hosts(listed, size, allocation, environment)
    is_here = scheduler == "Slurm" and {host.name for host in hosts} == {environment.get("SLURMD_NODENAME")}
    is_here = is_here or all(map(needs_no_login, hosts))
    shares: dict[str, Share] = {}
    if way is Way.SRUN and not flags.get("--dry-run") and not (is_here and (listed or size)):
        allocation, shares = _ask_slurm(environment)
        hosts = _choose_hosts(listed, size, allocation, environment)
    seatings = place(hosts, size)
    placements = _placements(seatings, flags)
    doubt = allocation.doubt if allocation and not listed else ""
    if is_here or (len(seatings) == 1 and needs_no_login(seatings[0].host)):
        return Layout(placements, None, doubt)
    destinations = [_destination(seating, way, flags.get("--ssh-port"), shares) for seating in seatings]
    return Layout(placements, _route(destinations, scheduler, way, flags, environment, settings), doubt)


def _lay_out_elastic(flags: Mapping[str, Any], environment: Mapping[str, str], settings: Settings) -> Layout:
    """The route has every slot that is known now, and the placements are those that the job would start with."""
    is_discovered = "--host-discovery-script" in flags
    if is_discovered and flags.get("--dry-run"):
        raise LaunchError("--dry-run starts nothing, so it cannot ask a --host-discovery-script. Give it -H instead.")
    listed, size = _listed_hosts(flags), None if is_discovered else flags.get("--num-proc")
    allocation = None if _stays_here(listed, size, environment) else read_allocation(environment)
    way = _way_to(allocation, environment)
    shares: dict[str, Share] = {}
    if way is Way.SRUN and not flags.get("--dry-run"):
        allocation, shares = _ask_slurm(environment)
    hosts = [] if is_discovered and way is not Way.SRUN else _choose_hosts(listed, size, allocation, environment)
    slots = sum(host.slots for host in hosts)
    terms = read_terms(flags, environment, settings, slots)
    first = [] if is_discovered else place(hosts, max(terms.first, min(slots, terms.most)))
    seatings = place(hosts, None) if hosts else []
    destinations = [_destination(seating, way, terms.ssh_port, shares) for seating in seatings]
    route = _route(destinations, allocation.scheduler if allocation else None, way, flags, environment, settings)
    return Layout(_placements(first, flags), route._replace(elasticity=terms))


def _ask_slurm(environment: Mapping[str, str]) -> tuple[Allocation | None, dict[str, Share]]:
    """The allocation as its controller has it, and what the job has on each node."""
    from halay._launch.srun import read_shares  # Other jobs start sooner without it.

    shares = read_shares(environment)
    return read_allocation(environment, {node: share.resources for node, share in shares.items()}), shares


def _way_to(allocation: Allocation | None, environment: Mapping[str, str]) -> Way:
    return Way.SRUN if allocation and allocation.scheduler == "Slurm" and "SLURM_JOB_ID" in environment else Way.SSH


def _route(
    destinations: list[Destination],
    scheduler: str | None,
    way: Way,
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    settings: Settings,
) -> Route:
    return Route(
        destinations,
        scheduler,
        _identity(flags.get("--ssh-identity-file")) if way is Way.SSH else None,
        start_seconds=settings.start.fail_after if environment.get("HOROVOD_START_TIMEOUT") else _START_SECONDS[way],
        silence_seconds=allowed_silence(environment.get(SILENCE_VARIABLE)),
        verbose=flags.get("--verbose", False),
    )


def _placements(seatings: list[Seating], flags: Mapping[str, Any]) -> list[Placement]:
    """A job on this machine alone goes by its hostname, but a dry run shows every host as it was listed."""
    if flags.get("--dry-run") and len(seatings) == 1:
        return [dataclasses.replace(each, hostname=seatings[0].host.name) for each in seatings[0].placements]
    return [placement for seating in seatings for placement in seating.placements]


def _listed_hosts(flags: Mapping[str, Any]) -> list[Host]:
    if "--hosts" in flags and "--hostfile" in flags:
        raise LaunchError("there is both a host list (-H) and a --hostfile. Give one of them.")
    if "--hostfile" in flags:
        return read_hostfile(flags["--hostfile"])
    return parse_hosts(flags["--hosts"]) if "--hosts" in flags else []


def _choose_hosts(
    listed: list[Host], size: int | None, allocation: Allocation | None, environment: Mapping[str, str]
) -> list[Host]:
    if listed and allocation and allocation.scheduler == "Slurm":
        return _as_nodes(listed, [node.name for node in allocation.hosts], environment.get("SLURMD_NODENAME"))
    if listed:
        return listed
    if size and (allocation is None or len({host.name for host in allocation.hosts}) == 1):
        # With no choice of host to make, the slots are no limit: `salloc -c8` has one.
        return [(allocation.hosts[0] if allocation else Host("localhost"))._replace(slots=size)]
    if allocation is None:
        raise LaunchError(f"the number of ranks is missing. Put -np before the command, {EXAMPLE}")
    slots = sum(host.slots for host in allocation.hosts)
    if size and size > slots:
        raise LaunchError(
            f"-np asks for {size} ranks, but the {allocation.scheduler} allocation has only {slots} slots. "
            "Lower -np, ask the scheduler for more tasks on each node, or give each node its ranks with -H."
        )
    return allocation.hosts


def _as_nodes(listed: list[Host], nodes: list[str], own_node: str | None) -> list[Host]:
    """The same list in Slurm's names, which may lack the domain that `hostname` prints, or have one that it doesn't."""
    by_name = {node.lower(): node for node in nodes}
    by_short_name = {name.partition(".")[0]: node for name, node in by_name.items()}
    own_node = own_node or next(filter(is_this_machine, nodes), None)
    hosts = []
    for host in listed:
        name = host.name.lower()
        node = by_name.get(name) or (by_name.get(name.partition(".")[0]) if "." in name else by_short_name.get(name))
        node = node or (own_node if is_this_machine(name) else None)
        if node is None:
            raise LaunchError(
                f"{host.name} is not in this Slurm allocation, which has {list_hosts(nodes)}. "
                "Leave the host list out, or build it from `scontrol show hostnames`."
            )
        hosts.append(Host(node, host.slots))
    return hosts


def _destination(seating: Seating, way: Way, port: int | None, shares: Mapping[str, Share]) -> Destination:
    host, ranks = seating.host, [placement.rank for placement in seating.placements]
    if way is Way.SRUN:  # For this node too, so that Slurm treats all ranks alike.
        return Destination(host.name, way, ranks, share=shares.get(host.name, Share()))
    if needs_no_login(host):
        return Destination(host.name, Way.LOCAL, ranks)
    return Destination(host.name, way, ranks, host.user, host.port or port)


def _identity(path: str | None) -> str | None:
    """The client would only warn, and try other keys."""
    if path is not None and not os.access(path := os.path.expanduser(path), os.R_OK):
        raise LaunchError(f"cannot read the SSH identity file {path}. Give -i the path of a private key.")
    return path


def _stays_here(listed: list[Host], size: int | None, environment: Mapping[str, str]) -> bool:
    """Whether the job asks for this machine, whatever a scheduler has allocated."""
    if listed:
        return all(is_loopback_name(host.name) and needs_no_login(host) for host in listed)
    return bool(size) and _is_one_task_of_many(environment)


def _is_one_task_of_many(environment: Mapping[str, str]) -> bool:
    """`srun -N4 horovodrun -np 8 ...` runs four jobs, each on its own node. An interactive shell is alone."""
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
    return "SLURM_STEP_ID" in environment and tasks != "1" and "SLURM_PTY_PORT" not in environment
