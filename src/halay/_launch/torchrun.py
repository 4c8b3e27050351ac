"""The variables that torchrun gives its ranks, from which a script's own `torch.distributed` starts."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from halay._config import RUN_ID_PREFIX, Placement

_OF_A_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME"
    r"|TORCHELASTIC_(RUN_ID|RESTART_COUNT|MAX_RESTARTS|USE_AGENT_STORE|ERROR_FILE)"
)
# It names the variables that we set although the user may, so that a launcher inside this one can tell.
_CHOSEN_VARIABLE = "HALAY_CHOSEN"
_USUAL_PORT = 29500
RUN_ID_VARIABLE = "TORCHELASTIC_RUN_ID"
RESTART_COUNT_VARIABLE = "TORCHELASTIC_RESTART_COUNT"


class Site(NamedTuple):
    """How the other hosts reach one host, and a port that is free there."""

    port: int
    address: str = "127.0.0.1"
    interface: str = "lo"


class Master(NamedTuple):
    """What one host is told: where rank 0 will serve torch's store, and the host's own interface and place."""

    address: str
    port: int
    interface: str
    host: int
    hosts: int


def master_for(host: int, sites: Sequence[Site]) -> Master:
    return Master(sites[0].address, sites[0].port, sites[host].interface, host, len(sites))


def is_set_for_each_rank(name: str) -> bool:
    return bool(_OF_A_RANK.fullmatch(name))


def without_outer_job(inherited: Mapping[str, str]) -> dict[str, str]:
    """A MASTER_ADDR that comes with a RANK is another job's. Without one it is the user's wish."""
    stale = {_CHOSEN_VARIABLE, *inherited.get(_CHOSEN_VARIABLE, "").split(",")}
    if "RANK" in inherited or RUN_ID_VARIABLE in inherited:
        stale |= {"MASTER_ADDR", "MASTER_PORT"}
    return {name: value for name, value in inherited.items() if name not in stale and not is_set_for_each_rank(name)}


def job_variables(max_restarts: int) -> dict[str, str]:
    return {
        RUN_ID_VARIABLE: RUN_ID_PREFIX + os.urandom(8).hex(),
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        RESTART_COUNT_VARIABLE: "0",
    }


def host_variables(master: Master, environment: Mapping[str, str]) -> dict[str, str]:
    """Left alone, Gloo and TensorPipe offer the address that the host's name has, which is often 127.0.1.1."""
    defaults = {"MASTER_ADDR": master.address, "MASTER_PORT": str(master.port)}
    if master.interface:
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), master.interface)
        if master.hosts > 1 and environment.get("HOROVOD_GLOO_IFACE"):  # NCCL's own choice is good otherwise.
            defaults["NCCL_SOCKET_IFNAME"] = f"={master.interface}"
    chosen = {name: value for name, value in defaults.items() if not environment.get(name)}
    place = {"GROUP_RANK": str(master.host), "GROUP_WORLD_SIZE": str(master.hosts)}
    return chosen | place | {_CHOSEN_VARIABLE: ",".join(chosen)}


def rank_variables(placement: Placement) -> dict[str, str]:
    numbers = {
        "RANK": placement.rank,
        "WORLD_SIZE": placement.size,
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_WORLD_SIZE": placement.local_size,
        "ROLE_RANK": placement.rank,
        "ROLE_WORLD_SIZE": placement.size,
    }
    return {name: str(number) for name, number in numbers.items()} | {"ROLE_NAME": "default"}


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that is bound but does not listen.

    The kernel gives it to nobody who asks for a free one, nor to an outgoing connection. Torch's store can listen on
    it all the same, because both sockets have SO_REUSEADDR.
    """
    with contextlib.ExitStack() as held:
        port = _USUAL_PORT
        with contextlib.suppress(OSError):  # A job that needs no network may run where it can have none.
            is_dual = socket.has_dualstack_ipv6()
            holder = held.enter_context(socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET))
            if is_dual:
                holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            holder.bind(("", 0))
            # Only now: with it, some kernels would pick a port that another job holds in the same way.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port = holder.getsockname()[1]
        yield port
