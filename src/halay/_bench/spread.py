"""The launcher for the benchmark's own hosts. It gives every contestant the variables that torchrun would."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from halay._bench.hosts import ADDRESSES, Prefix


def launcher(hosts: Sequence[Prefix], ranks_per_host: int, port: int) -> tuple[str, ...]:
    return sys.executable, "-P", "-m", __name__, json.dumps(hosts), str(ranks_per_host), str(port)


def main(hosts: Sequence[Prefix], ranks_per_host: int, port: str, command: Sequence[str]) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    size = len(hosts) * ranks_per_host
    ranks: dict[int, subprocess.Popen[bytes]] = {}
    try:
        for rank in range(size):
            host, local_rank = divmod(rank, ranks_per_host)
            numbers = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": ranks_per_host}
            variables = {name: str(number) for name, number in numbers.items()}
            variables |= {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": port}
            process = subprocess.Popen([*hosts[host], *command], env=os.environ | variables)
            ranks[process.pid] = process
        while ranks:
            pid, status = os.wait()
            ranks.pop(pid)
            if status:
                return 1
        return 0
    finally:
        for process in ranks.values():
            process.kill()
            process.wait()


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:]))
