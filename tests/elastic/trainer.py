"""An elastic script for tests: `trainer.py FOLDER [NAME=CODE ...]`. It trains until FOLDER has a file `stop`.

The code named `setup` runs before elastic.run, `step` before each step, `commit` in place of the commit, and `end`
last. Every step adds a number from each rank to the weights, so a test can replay the job from its history.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np

import halay.numpy as hvd


def step_from(weights, step, size):
    """What a single process makes of one step."""
    return weights + sum(share(weights, step, rank) for rank in range(size))


def share(weights, step, rank):
    return (weights * 31 + np.arange(len(weights)) * step + rank) % 1009


def replay(sizes):
    weights = np.zeros(8, np.int64)
    for step, size in enumerate(sizes):
        weights = step_from(weights, step, size)
    return weights.tolist()


def report(event, **fields):
    place = {"rank": hvd.rank(), "size": hvd.size(), "local_rank": hvd.local_rank(), "host": socket.gethostname()}
    print(json.dumps({"event": event, "pid": os.getpid(), **place, **fields}))


@hvd.elastic.run
def train(state):
    report("train", step=len(state.sizes))
    while not state.is_done:
        step = len(state.sizes)
        exec(hooks.get("step", ""), globals(), locals())
        state.weights += hvd.allreduce(share(state.weights, step, hvd.rank()), op=hvd.Sum)
        state.sizes.append(hvd.size())
        state.is_done = bool(hvd.allreduce(np.array([int((folder / "stop").exists())]), op=hvd.Max)[0])
        report("step", step=step)
        exec(hooks.get("commit", "state.commit()"), globals(), locals())
        time.sleep(0.01)


if __name__ == "__main__":
    folder, hooks = Path(sys.argv[1]), dict(hook.split("=", 1) for hook in sys.argv[2:])
    worker = int(os.environ.get("HALAY_WORKER", os.environ["HOROVOD_RANK"]))
    hvd.init()
    report("init")
    state = hvd.elastic.ObjectState(weights=np.zeros(8, np.int64), sizes=[], is_done=False)
    state.register_reset_callbacks([lambda: report("reset")])
    exec(hooks.get("setup", ""))
    train(state)
    report("done", weights=state.weights.tolist(), sizes=state.sizes)
    exec(hooks.get("end", ""))
