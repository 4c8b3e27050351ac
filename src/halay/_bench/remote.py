"""Real hosts: which ones the launcher's flags choose, and who can take part there."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from halay._bench import mpi
from halay._bench.contestants import NEW_OUTPUT, Absence, Contestant, Role, lack_of, line_up
from halay._config import read_settings
from halay._launch.command_line import parse
from halay._launch.job import LaunchError
from halay._launch.routing import lay_out
from halay._launch.schedulers import read_allocation

REMOTE_PARTS = ("allreduce", "collectives", "dtypes", "training")


@dataclass(frozen=True)
class RemoteHosts:
    flags: tuple[str, ...]  # for `halay run`
    names: tuple[str, ...]
    scheduler: str | None


def choose_hosts(flags: Sequence[str], environment: Mapping[str, str]) -> tuple[int, RemoteHosts | None]:
    """The number of ranks, and their hosts unless all are on this machine. May raise `LaunchError`."""
    values = {key: choice.value for key, choice in parse(list(flags))[0].items()}
    if not values.keys() & {"--hosts", "--hostfile"}:
        allocation = read_allocation(environment)
        if allocation is None or len({host.name for host in allocation.hosts}) == 1:
            values.setdefault("--num-proc", 2)
            flags = [*flags, "-np", str(values["--num-proc"])]
    placements, route, _ = lay_out(values, environment, read_settings({}))
    if len(placements) < 2:
        raise LaunchError("the hosts have one slot, and the benchmark needs two. Give more, as in -H node1:2")
    if route is None:
        return len(placements), None
    return len(placements), RemoteHosts(tuple(flags), tuple(each.name for each in route.destinations), route.scheduler)


def line_up_remotely(
    hosts: RemoteHosts, parts: Collection[str], peers: Collection[str]
) -> tuple[list[Contestant], list[Absence]]:
    """Every host has this machine's Python, and so its packages. Each library runs with its defaults."""
    launcher = (sys.executable, "-m", "halay", "run", *hosts.flags)
    local, absent = line_up(2, parts, {"gloo"} & set(peers))
    present = [
        replace(each, launcher=launcher, environment={}, is_remote=True) for each in local if each.name != "copy"
    ]
    if "horovod" in peers:
        absent.append(Absence("horovod", "it takes part only on one machine. Leave the hosts out."))
    calls = tuple(part for part in ("allreduce", "collectives") if part in parts)
    families = [family for family in mpi.FAMILIES if family in peers and calls]
    # `halay run --mpi` takes the first on PATH, which on a cluster is the one that is set up for its network.
    found = mpi.identify_mpirun() if families else None
    for family in families:
        if lacking := lack_of("mpi4py", family):
            absent += lacking
        elif hosts.scheduler:
            absent.append(Absence(family, f"MPI takes part on SSH hosts, but not under {hosts.scheduler}."))
        elif found is None or found[0] != family:
            reason = "on several hosts only the first mpirun on PATH takes part."
            absent.append(Absence(family, f"{reason} Put that of {mpi.FAMILIES[family]} first."))
        else:
            name = f"{mpi.FAMILIES[family]} {found[1]}"
            kept = Contestant(name, Role.PEER, "mpi", calls, found[1], (*launcher, "--mpi"), is_remote=True)
            present.append(kept)
            if "collectives" in calls:
                present.append(
                    replace(kept, name=f"{name} ({NEW_OUTPUT})", backend="mpi, new output", parts=calls[-1:])
                )
    return present, absent
