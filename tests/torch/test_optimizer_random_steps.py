"""Seeded steps in which each rank does something else, against gradients that are worked out by hand."""

import random
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import halay.torch as hvd
from halay.torch import _overlap
from tests.torch.overlap import forced_overlap, in_pairs
from tests.torch.training import descend

COUNT = 7
WAYS = ("backward", "shuffled", "partial", "sparse", "skipped", "by hand", "retried", "given up", "joined")
each_linear_op = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])


def draw(dice, way):
    """The gradient of each parameter that a rank reaches, in the order of its forward pass."""
    indices = list(range(COUNT))
    if way == "shuffled":
        dice.shuffle(indices)
    if way in ("partial", "retried"):
        indices = sorted(dice.sample(indices, dice.randint(1, COUNT - 1)))
    return {} if way in ("skipped", "given up", "joined") else {index: dice.randint(1, 99) for index in indices}


def backward(parameters, grads, sparse=(), fails_at=None):
    terms = []
    for index, grad in grads.items():
        terms.append(nn.functional.embedding(torch.arange(2), parameters[index], sparse=index in sparse) * grad)
        if index == fails_at:
            terms[-1].register_hook(lambda _: 1 // 0)
    sum(terms).sum().backward()


def act(optimizer, parameters, way, grads):
    if way in ("retried", "given up", "joined"):
        with pytest.raises(ZeroDivisionError):
            backward(parameters, dict.fromkeys(range(COUNT), 1000), fails_at=1)
        optimizer.zero_grad()
    if way == "by hand":
        for index, grad in grads.items():
            parameters[index].grad = torch.full_like(parameters[index], grad)
    elif grads:
        backward(parameters, grads, sparse=(3, 6) if way == "sparse" else ())
    if way != "joined":
        optimizer.step()


@pytest.mark.ranks(3)
@pytest.mark.transports("memory", "gloo")
@each_linear_op
def test_in_host_memory(op):
    take_random_steps(op)


@pytest.mark.ranks(2, environments={"device": {"HALAY_DEVICE_BACKENDS": "cpu:gloo"}})
@each_linear_op
def test_on_a_device(op):
    take_random_steps(op)


def take_random_steps(op):
    dice, size, rank = random.Random(op), hvd.size(), hvd.rank()
    parameters = [nn.Parameter(torch.zeros(2, 1, dtype=torch.float64)) for _ in range(COUNT)]
    optimizer = descend(*parameters, op=op)
    with (
        forced_overlap(in_pairs) as sent,
        mock.patch.object(_overlap, "_REVIEW_EVERY", 2),
        warnings.catch_warnings(action="ignore"),
    ):
        for number in range(300):
            is_odd = dice.random() < 0.35
            ways = [dice.choice(WAYS) if is_odd and dice.random() < 0.7 else "backward" for _ in range(size)]
            grads, loner = [draw(dice, way) for way in ways], dice.randrange(20 * size)
            if loner < size:
                if loner == rank:
                    backward(parameters, dict.fromkeys(range(COUNT), 1000))
                hvd.barrier()
            optimizer.zero_grad()
            act(optimizer, parameters, ways[rank], grads[rank])
            for index, parameter in enumerate(parameters if ways[rank] != "joined" else []):
                total = sum(theirs.get(index, 0) for theirs in grads) / (size if op == hvd.Average else 1)
                actual = None if parameter.grad is None else parameter.grad.to_dense().flatten().tolist()
                assert actual == (pytest.approx([total] * 2) if total else None), (number, index, ways)
            if "joined" in ways:
                hvd.join()
    assert len(sent) > 300
