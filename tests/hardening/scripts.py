"""Commands for real jobs."""

import sys

from tests.launch.jobs import python

HALAY = [sys.executable, "-m", "halay"]
SHORT_BENCH = [
    "bench",
    "--parts",
    "allreduce",
    "--peers",
    "none",
    "--sizes",
    "4",
    "--repeats",
    "1",
    "--turn-seconds",
    "0.01",
]
_START = """
import numpy as np, halay.numpy as hvd
hvd.init()
print("sum", hvd.allreduce(np.ones(1, int), op=hvd.Sum)[0])
"""


def ranks(code=""):
    """It prints `sum 2` on two ranks, and then runs `code`."""
    return python(_START + code)


def training(steps, before="pass"):
    """It prints `from N`, runs `before`, and trains up to `steps`. A checkpoint has 160 kB."""
    return ranks(f"""
@hvd.elastic.run
def train(state):
    print("from", state.step)
    {before}
    assert (state.weights == state.step).all()
    while state.step < {steps}:
        state.step += 1
        state.weights += 1
        state.commit()

train(hvd.elastic.ObjectState(step=0, weights=np.zeros(20_000)))
""")
