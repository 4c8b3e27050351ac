"""`start.py READY_FILE BEACON_PORT NEED,... BOOT...` prepares a pod, and then becomes the node's first process.

It leaves a beacon behind: a port that is open from when logins work until the node is told to stop. The kubelet and the
discovery script probe that one, since sshd would log each probe, and from OpenSSH 9.8 on lock out its sender.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

# Long enough for an elastic job to see a dead node leave its list, after which its slots count as new. It also lets DNS
# learn of a new pod before the first question, whose denial would be cached.
_PAUSE_SECONDS = 3
_DNS_SECONDS = 120
_ANSWERS_IN_A_ROW = 10  # Each of the cluster's DNS servers has a cache of its own.


def search_first(domain: str) -> None:
    """Make the other nodes' short names resolve. A manifest cannot: the API does not tell the cluster's DNS domain."""
    path = Path("/etc/resolv.conf")
    lines = [line.split() for line in path.read_text().splitlines()]
    searched = [name for words in lines if words[:1] == ["search"] for name in words[1:] if name != domain]
    others = [words for words in lines if words[:1] != ["search"]]
    path.write_text("".join(" ".join(words) + "\n" for words in [["search", domain, *searched], *others]))


def await_record(name: str, own_addresses: set[object]) -> None:
    deadline, answers = time.monotonic() + _DNS_SECONDS, 0
    while answers < _ANSWERS_IN_A_ROW:
        try:  # With the last dot, /etc/hosts does not answer.
            is_known = any(entry[4][0] in own_addresses for entry in socket.getaddrinfo(f"{name}.", None))
        except OSError:
            is_known = False
        answers = answers + 1 if is_known else 0
        if not is_known and time.monotonic() > deadline:
            sys.exit(
                f"DNS has not learnt of {name} within {_DNS_SECONDS} s. "
                "Check the cluster's DNS, and that no NetworkPolicy keeps this pod from it."
            )
        time.sleep(0.02 if is_known else 0.5)


def be_beacon(ready_file: str, port: int) -> None:
    while not os.path.exists(ready_file):
        time.sleep(0.02)
    has_both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both else socket.AF_INET
    with socket.create_server(("", port), family=family, dualstack_ipv6=has_both) as server:
        while True:
            with contextlib.suppress(ConnectionError):
                server.accept()[0].close()


def main(ready_file: str, beacon_port: str, needs: str, *boot: str) -> None:
    if os.getpid() != 1:
        sys.exit("This must be the first process of a pod that does not share its process namespace.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # The kernel drops it for a first process with no handler.
    if code := subprocess.call([sys.executable, str(Path(__file__).with_name("check_image.py")), *needs.split(",")]):
        sys.exit(code)
    own = socket.getaddrinfo(socket.gethostname(), None, flags=socket.AI_CANONNAME)  # From the kubelet's /etc/hosts.
    full_name = own[0][3]
    try:
        search_first(full_name.partition(".")[2])
    except OSError as error:
        sys.exit(f"Cannot change /etc/resolv.conf: {error.strerror}. A node must run as root, with a writable root.")
    time.sleep(_PAUSE_SECONDS)
    await_record(full_name, {entry[4][0] for entry in own})
    if not os.fork():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        be_beacon(ready_file, int(beacon_port))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # It then waits for the next program's handler.
    os.execvp(boot[0], boot)


if __name__ == "__main__":
    main(*sys.argv[1:])
