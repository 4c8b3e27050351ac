"""`on-all-nodes COMMAND...` runs a command on every node of the hostfile, in this folder. If one fails, all end."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path


def main(*command: str) -> int:
    if not command or command[0].startswith("-"):
        print(__doc__, file=sys.stderr)
        return 2
    nodes = [line.split()[0] for line in Path("/etc/mpi/hostfile").read_text().splitlines()]
    tethered = " ".join(map(shlex.quote, ["python3", "/etc/halay/tether.py", *command]))
    remote = f"cd {shlex.quote(os.getcwd())} && exec {tethered}"
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    clients = {}
    try:
        for node in nodes:
            client = subprocess.Popen(["ssh", "-T", "-o", "BatchMode=yes", node, remote], stdin=subprocess.DEVNULL)
            clients[client.pid] = node, client
        while clients:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            assert ended is not None
            node, client = clients.pop(ended.si_pid)
            if code := client.wait():
                print(f"on-all-nodes: the command on {node} has failed with code {code}.", file=sys.stderr)
                return code if code > 0 else 128 - code
        return 0
    finally:
        for _, client in clients.values():
            client.terminate()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
