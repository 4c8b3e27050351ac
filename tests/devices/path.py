"""Runs tests on the path of a GPU's tensors: on the CPU over Gloo, and on GPUs where there are any."""

import contextlib
import os
from unittest import mock

import pytest
import torch

import halay.torch as hvd
from halay._transport import installed
from halay._transport.devices.watch import WatchedGroup

ENVIRONMENT = {"HALAY_DEVICE_BACKENDS": "cpu:gloo"}

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_every_device = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def on_device_path(*sizes, **variables):
    return pytest.mark.ranks(*sizes, seconds=300, environments={"device": ENVIRONMENT | variables})


def own_device(kind):
    """Ranks that outnumber the GPUs share them, and so go through host memory."""
    return torch.device(kind, hvd.local_rank() % torch.cuda.device_count()) if kind == "cuda" else torch.device(kind)


@contextlib.contextmanager
def launches():
    """Collects the name of each operation that a back end is given."""
    names, run = [], WatchedGroup.run

    def note(self, start, *arguments):
        names.append(start.__name__)
        run(self, start, *arguments)

    with mock.patch.object(WatchedGroup, "run", note):
        yield names


@contextlib.contextmanager
def restarted(**variables):
    """A new session with these variables. Yields the notices about host memory."""
    notices = []
    hvd.shutdown()
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(installed, "notice", notices.append),
        mock.patch.object(installed, "_staged_types", set()),
    ):
        hvd.init()
        yield notices
