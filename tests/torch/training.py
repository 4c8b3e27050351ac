"""Runs one training script on the ranks' shares of each batch, and again in one process on the whole batch."""

import contextlib
import warnings
from unittest import mock

import torch
from torch import nn

import halay.torch as hvd
from halay.torch import _reducer


def random(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def seeded(make, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return make()


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)


def leaf(*values):
    return nn.Parameter(torch.tensor(values, dtype=torch.float64))


def descend(*parameters, **options):
    """An optimizer whose step subtracts the gradient."""
    return hvd.DistributedOptimizer(torch.optim.SGD(parameters, lr=1), **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_values(actual, expected):
    torch.testing.assert_close(actual.detach(), torch.tensor(expected, dtype=actual.dtype))


def assert_same_on_all_ranks(value, process_set=hvd.global_process_set):
    for theirs in hvd.allgather_object(value, process_set=process_set):
        assert_same(value, theirs)


class Run:
    """What a script works with. `ranks` is None for the single process."""

    def __init__(self, model, make_optimizer, ranks, options):
        self.model, self.ranks, self.options = model, ranks, options
        self._make_optimizer = make_optimizer

    def wrap(self, optimizer, **options):
        if self.ranks is None:
            optimizer.synchronize, optimizer.skip_synchronize = lambda: None, contextlib.nullcontext
            return optimizer
        return hvd.DistributedOptimizer(optimizer, self.model.named_parameters(), **self.options | options)

    def optimizer(self, parameters=None):
        return self.wrap(self._make_optimizer(self.model.parameters() if parameters is None else parameters))

    def share(self, batch):
        return batch if self.ranks is None else batch.chunk(self.ranks.size())[self.ranks.rank()]

    def loss(self, step, forward=None):
        dtype = next(self.model.parameters()).dtype
        inputs, targets = self.share(random(12, 6, seed=step).to(dtype)).split([4, 2], 1)
        errors = ((forward or self.model)(inputs) - targets).square()
        return errors.sum() / 24 if self.options.get("op") == hvd.Sum else errors.mean()

    def train(self, optimizer=None, steps=range(5), forward=None):
        optimizer = optimizer or self.optimizer()
        for step in steps:
            optimizer.zero_grad()
            self.loss(step, forward).backward()
            optimizer.step()


def compare(script=Run.train, make_model=mlp, make_optimizer=sgd, tolerance=1e-11, **options):
    """Returns how many reductions the ranks made. A warning from Halay or a scheduler is a failure."""
    ranks = options.get("process_set", hvd.global_process_set)
    single, spread = (Run(seeded(make_model), make_optimizer, where, options) for where in (None, ranks))
    seeded(lambda: script(single))
    with counting_reductions() as counter, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(optimizer|step\\(\\))", UserWarning)
        seeded(lambda: script(spread))
    weights = [
        {name: value for name, value in run.model.state_dict().items() if not nn.parameter.is_lazy(value)}
        for run in (spread, single)
    ]
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)
    assert_same_on_all_ranks(weights[0], ranks)
    return counter.call_count


def counting_reductions():
    return mock.patch.object(_reducer, "reduce_gradients", wraps=_reducer.reduce_gradients)
