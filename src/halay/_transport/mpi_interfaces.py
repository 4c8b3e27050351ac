"""Keeps Open MPI off the bridges of containers and virtual machines.

It tries every interface, and hangs on one such as docker0, which has the same address on every host.
"""

import os
import re
import socket
import subprocess
from collections.abc import Sequence

_BRIDGE = re.compile(r"(docker|podman|cni-podman|lx[cd]br|virbr)\d+|br-[0-9a-f]{12}|docker_gwbridge")
_SETTING = "mca:btl:tcp:param:btl_tcp_if_"
_VARIABLE = "OMPI_MCA_btl_tcp_if_"


def avoid_bridges() -> None:
    """Before MPI starts. A choice of the user's or the site's stands, as Open MPI refuses to have two."""
    bridges = [name for _, name in socket.if_nameindex() if _BRIDGE.fullmatch(name)]
    if not bridges or any(name.startswith(_VARIABLE) for name in os.environ):
        return
    try:  # Only Open MPI knows where its files of settings are.
        command = ["ompi_info", "--parsable", "--level", "9", "--param", "btl", "tcp"]
        shown = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return
    if excluded := exclusion(shown, bridges):
        os.environ[f"{_VARIABLE}exclude"] = excluded


def exclusion(shown: str, bridges: Sequence[str]) -> str:
    """From what ompi_info shows: its default with the bridges added, or nothing if somebody has chosen."""
    lines = (line.removeprefix(_SETTING).split(":", 2) for line in shown.splitlines() if line.startswith(_SETTING))
    facts = {(name, field): value for name, field, value in lines}
    if {facts.get((name, "source")) for name in ("include", "exclude")} != {"default"}:
        return ""
    return ",".join([facts["exclude", "value"], *bridges])
