"""A script for jobs on several hosts. Each rank checks that it ends with the weights of a single process."""

import socket

import numpy as np

import halay.numpy as hvd

rows = np.random.default_rng(0).normal(size=(24, 5))
labels = rows @ np.arange(5.0) > 0


def train(share, average):
    weights = np.zeros(5)
    for _ in range(20):
        errors = 1 / (1 + np.exp(-rows[share] @ weights)) - labels[share]
        weights -= average(errors @ rows[share] / len(errors))
    return weights


hvd.init()
together = train(slice(hvd.rank(), None, hvd.size()), hvd.allreduce)
np.testing.assert_allclose(together, train(slice(None), lambda gradient: gradient), rtol=1e-12)
print(f"trained on {socket.gethostname()} with {hvd.size()} ranks")
