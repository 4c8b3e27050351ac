"""`on-all-nodes COMMAND...` runs a command on every node, in this folder and with the variables that you have set.

If it fails on one node, or on Ctrl-C, all are asked to end. A second Ctrl-C kills them.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

# A shell that is older than the last scaling has stale ones.
_OF_A_NODE = re.compile(r"NNODES|NUM_NODES|NODE_RANK|HOSTNAME|SSH_.*|TMUX.*|TERM|DISPLAY|SHLVL|(OLD)?PWD|_")


def users_variables() -> dict[str, str]:
    """Those that a new login lacks or has otherwise. The rest may differ between nodes, as the list of GPUs does."""
    show = f"exec {shlex.quote(sys.executable)} -c 'import json, os; print(); print(json.dumps(dict(os.environ)))'"
    given = {name: os.environ[name] for name in ("HOME", "SHELL", "USER", "LOGNAME") if name in os.environ}
    output = subprocess.check_output(["/bin/sh", "/etc/halay/login"], env={**given, "SSH_ORIGINAL_COMMAND": show})
    fresh = json.loads(output.splitlines()[-1])
    return {
        name: value for name, value in os.environ.items() if fresh.get(name) != value and not _OF_A_NODE.fullmatch(name)
    }


def torchrun_variables(number: int, count: int) -> dict[str, str]:
    """torchrun takes the defaults of its flags from these. On one node alone they would make it wait for the others."""
    names = ("MASTER_ADDR", "MASTER_PORT", "NPROC_PER_NODE")
    if not all(name in os.environ for name in names):
        return {}
    return {"PET_NNODES": str(count), "PET_NODE_RANK": str(number), **{f"PET_{n}": os.environ[n] for n in names}}


def tell(client: subprocess.Popen[bytes], data: bytes) -> None:
    assert client.stdin is not None
    with contextlib.suppress(OSError):  # Its exit code will say why.
        while data:
            data = data[os.write(client.stdin.fileno(), data) :]


def main(*command: str) -> int:
    if not command or command[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 2
    nodes = [line.split()[0] for line in Path("/etc/mpi/hostfile").read_text().splitlines()]
    tethered = shlex.join(["python3", "/etc/halay/tether.py", "--led", *command])
    remote, variables = f"cd {shlex.quote(os.getcwd())} && exec {tethered}", users_variables()
    clients: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
    for number, node in enumerate(nodes):
        login = ["ssh", "-T", "-o", "BatchMode=yes", node, remote]
        # Apart from this group's signals: the connections must last until the commands have ended.
        client = subprocess.Popen(login, stdin=subprocess.PIPE, start_new_session=True)
        tell(client, json.dumps({**torchrun_variables(number, len(nodes)), **variables}).encode() + b"\n")
        clients[client.pid] = node, client
    result = 0

    def ask_all_to_end(code: int) -> None:
        nonlocal result
        result = result or code
        for _, client in list(clients.values()):
            tell(client, b"!")

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda received, _: ask_all_to_end(128 + received))
    while clients:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended is not None
        node, client = clients.pop(ended.si_pid)
        if (code := client.wait()) and not result:
            ask_all_to_end(code if code > 0 else 128 - code)
            print(f"on-all-nodes: the command on {node} has failed with code {code}.", file=sys.stderr)
    return result


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
