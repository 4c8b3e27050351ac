"""torch.distributed's default group, for the ranks of a test."""

import contextlib
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

import halay.numpy as job


@contextlib.contextmanager
def default_group(folder, backend="halay", seconds=60):
    """Gives the rank and the size."""
    store = dist.FileStore(str(folder / job.broadcast_object(f"store{len(list(folder.iterdir()))}", 0)), job.size())
    dist.init_process_group(backend, None, timedelta(seconds=seconds), job.size(), job.rank(), store)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch is retiring the coalesced forms.
            yield job.rank(), job.size()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def values(rank, count=6, dtype=torch.float32):
    """Small whole numbers, which every type and every order of addition gets right."""
    return torch.randint(1, 4, (count,), generator=torch.Generator().manual_seed(rank)).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
