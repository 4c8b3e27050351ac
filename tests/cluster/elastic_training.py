"""Trains until the file `enough` appears. Every rank then checks that it has the weights of a single process."""

import os
import socket
import time

import numpy as np

import halay.numpy as hvd

rows = np.random.default_rng(0).normal(size=(24, 5))
labels = rows @ np.arange(5.0) > 0


def gradient(weights, share):
    errors = 1 / (1 + np.exp(-rows[share] @ weights)) - labels[share]
    return errors @ rows[share] / len(rows)


@hvd.elastic.run
def train(state):
    hosts = hvd.allgather_object(socket.gethostname())
    if hvd.rank() == 0:
        print("training on", *sorted(hosts), "now")
    while not hvd.broadcast_object(os.path.exists("enough")):
        state.weights -= hvd.allreduce(gradient(state.weights, slice(hvd.rank(), None, hvd.size())), op=hvd.Sum)
        state.steps += 1
        state.commit()
        time.sleep(0.05)


hvd.init()
state = hvd.elastic.ObjectState(weights=np.zeros(5), steps=0)
train(state)
alone = np.zeros(5)
for _ in range(state.steps):
    alone -= gradient(alone, slice(None))
np.testing.assert_allclose(state.weights, alone, rtol=1e-9)
print(f"{socket.gethostname()} has the right weights")
