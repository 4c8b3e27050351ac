"""`discover.py HOSTFILE BEACON_PORT` prints HOST:SLOTS for each node of the hostfile whose beacon answers."""

from __future__ import annotations

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CONNECT_SECONDS = 2.5  # Enough for a lost packet to be sent again.


def is_up(name: str, port: int) -> bool:
    try:
        socket.create_connection((name, port), _CONNECT_SECONDS).close()
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:  # That says nothing of the node. If this fails, a job keeps its hosts.
            sys.exit(f"The cluster's DNS does not answer for {name}")
        return False
    except OSError:
        return False
    return True


def main(hostfile: str, beacon_port: str) -> None:
    domain = socket.getaddrinfo(socket.gethostname(), None, flags=socket.AI_CANONNAME)[0][3].partition(".")[2]
    slots = dict(line.split(" slots=") for line in Path(hostfile).read_text().splitlines())
    with ThreadPoolExecutor(64) as pool:
        # The short name of a missing node would be tried in every search domain, and might be found in another.
        answers = list(pool.map(lambda node: is_up(f"{node}.{domain}.", int(beacon_port)), slots))
    print("".join(f"{node}:{slots[node]}\n" for index, node in enumerate(slots) if answers[index]), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
