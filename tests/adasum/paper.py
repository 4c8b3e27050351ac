"""Adasum as "Scaling Distributed Training with Adaptive Summation" defines it, in one process."""

import numpy as np


def pair(a, b):
    dot = np.vdot(a, b)
    return sum(x * (1 - dot / (2 * np.vdot(x, x)) if x.any() else 1) for x in (a, b))


def adasum(tensors):
    """The left half is the largest power of two that leaves something for the right."""
    if len(tensors) == 1:
        return np.asarray(tensors[0], np.float64)
    half = 1 << (len(tensors) - 1).bit_length() - 1
    return pair(adasum(tensors[:half]), adasum(tensors[half:]))


def values(rank, shape=(5, 3), dtype=np.float32):
    """Neither parallel nor orthogonal to those of other ranks, and of another length."""
    return np.asarray(np.random.default_rng(rank).normal(0.7, 1 + rank / 2, shape), dtype)


def expected(ranks, shape=(5, 3), dtype=np.float32):
    return adasum([values(rank, shape, dtype) for rank in ranks])
