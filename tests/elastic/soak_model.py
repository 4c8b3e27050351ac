"""What the soak trains. All values are small whole numbers, so sums have the same bits in any order."""

import zlib

import numpy as np

SAMPLES = 203  # No size of job divides it.
BATCH = 4
SHAPE = (4096, 64)
_PRIME = 251
_LARGE_EVERY = 3
# With it a gradient has 4 MiB, which cross between hosts in several chunks.
_SPREAD = (np.arange(4 * SHAPE[0], dtype=np.float32) % 7 + 1)[:, None]


def first_weights():
    return (np.arange(SHAPE[0] * SHAPE[1]) % _PRIME).astype(np.int32).reshape(SHAPE)


def gradient(weights, samples):
    rows = np.asarray(samples, np.int64)
    return ((weights[rows * 19] * (rows[:, None] + 1)) % _PRIME).sum(0).astype(np.float32)


def is_large(step):
    return step % _LARGE_EVERY == 0


def message(step, own_gradient):
    """What a rank gives to the step's allreduce."""
    return _SPREAD * own_gradient if is_large(step) else own_gradient


def updated(weights, total):
    change = total.reshape(4, *SHAPE).sum(0) if total.ndim == 2 else total
    return (weights * 3 + change.astype(np.int32)) % _PRIME


def digest(weights):
    return zlib.crc32(np.ascontiguousarray(weights))
