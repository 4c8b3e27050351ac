"""Makes gradients leave during backward() on one host too."""

import contextlib
from unittest import mock

from halay.torch import _overlap


def each_alone(sizes, *_):
    return [[index] for index in range(len(sizes))]


def in_pairs(sizes, *_):
    """For gradients of one kind. The last one or two stay for the closing call."""
    return [[index, index + 1] for index in range(0, len(sizes) - 2, 2)]


@contextlib.contextmanager
def forced_overlap(divide=each_alone):
    """Gives a list of the buckets' labels, which grows as they leave."""
    sent = []

    class Counted(_overlap.Shipment):
        def __init__(self, bucket, *arguments):
            super().__init__(bucket, *arguments)
            sent.append(bucket.label)

    with mock.patch.multiple(_overlap, is_worthwhile=lambda *_: True, divide=divide, Shipment=Counted):
        yield sent
