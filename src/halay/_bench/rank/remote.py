"""One rank of a contestant on real hosts, where only the launcher's input and output lead to the benchmark.

Rank 0 reads the requests and passes them on. Each rank prints its own answers.
"""

import json
import os
import queue
import sys
import threading
from typing import Any

from halay._bench.rank import ANSWER_MARK, SECRET_VARIABLE
from halay._bench.rank.star import Star
from halay._bench.rank.tasks import ON_ANY_HOSTS, Tasks


def main(backend_name: str) -> None:
    rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    if rank == 0:
        threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    star = Star((os.environ["MASTER_ADDR"], port), rank, size, os.environ[SECRET_VARIABLE])
    backend = ON_ANY_HOSTS[backend_name](None)
    tasks = Tasks(backend, star)
    answer: dict[str, Any] = {"result": backend.size}
    while True:
        sys.stdout.write(f"{ANSWER_MARK}{json.dumps(answer)}\n")
        sys.stdout.flush()
        request = star.spread(requests.get() if rank == 0 else None)
        if request["task"] == "finish":
            backend.finish()
            return
        answer = tasks.answer(request)


def _listen(requests: "queue.SimpleQueue[dict[str, Any]]") -> None:
    """On its own thread. When the benchmark ends, however it ends, so does this rank, and with it the job."""
    try:
        # Not sys.stdin, whose lock Python needs in order to exit.
        with open(0, "rb", closefd=False) as lines:
            for line in lines:
                requests.put(json.loads(line))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
