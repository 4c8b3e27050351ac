"""The optimizer's other tests again, with each gradient in a bucket of its own from the second reduction on."""

import functools
import importlib

import pytest

from tests.torch.overlap import forced_overlap

pytestmark = pytest.mark.ranks(2)


def with_buckets(test):
    @functools.wraps(test)
    def wrapped(**arguments):
        with forced_overlap():
            test(**arguments)

    wrapped.__module__ = __name__
    return wrapped


for topic in ("", "_lifetime", "_parameters", "_scripts", "_uneven"):
    for name, value in vars(importlib.import_module(f"tests.torch.test_optimizer{topic}")).items():
        if name.startswith("test_"):
            assert name not in globals()
            globals()[name] = with_buckets(value)

test_a_compiled_step = with_buckets(importlib.import_module("tests.torch.test_compile").test_a_whole_step)
