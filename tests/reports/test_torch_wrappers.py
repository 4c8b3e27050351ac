"""Optimizers that hold another one.

https://github.com/horovod/horovod/issues/1354 and https://github.com/lonePatient/lookahead_pytorch/issues/3

Horovod could not wrap a Lookahead optimizer, nor find its state. Such classes skip `Optimizer.__init__`, share the
inner optimizer's groups, and keep most of their state in it.
"""

import collections
import copy

import pytest
import torch

import horovod.torch as hvd
from tests.torch.training import assert_same, assert_same_on_all_ranks, mlp, random, seeded


class Wrapper(torch.optim.Optimizer):
    """It has no state of its own, and leaves everything to the inner optimizer."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)
        self.param_groups = self.inner.param_groups


class Lookahead(Wrapper):
    """Every third step goes half the way back. The count is in no group and in no `state`."""

    def __init__(self, inner):
        super().__init__(inner)
        self.state, self.count = collections.defaultdict(dict), 0

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("slow", parameter.clone())
        super().step(closure)
        self.count += 1
        if self.count % 3 == 0:
            for parameter, state in self.state.items():
                parameter.copy_(state["slow"].lerp_(parameter, 0.5))

    def state_dict(self):
        slow = [dict(self.state[parameter]) for parameter in self.param_groups[0]["params"]]
        return {"inner": super().state_dict(), "slow": slow, "count": self.count}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["inner"])
        self.state.update(zip(self.param_groups[0]["params"], copy.deepcopy(state_dict["slow"]), strict=True))
        self.count = state_dict["count"]


class Sharing(Wrapper):
    """It looks into the inner optimizer's moments through a `state` that is the same object."""

    def __init__(self, inner):
        super().__init__(inner)
        self.state = inner.state

    @torch.no_grad()
    def step(self, closure=None):
        super().step(closure)
        for state in self.state.values():
            state["momentum_buffer"].clamp_(-0.05, 0.05)


class Clipping(torch.optim.Optimizer):
    """Built as sharpness-aware optimizers are: its `state_dict()` lacks the inner optimizer's state."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.5)
        return self.inner.step(closure)


def build(kind, distributed=None, seed=0):
    model = seeded(mlp, seed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if distributed == "inner":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    optimizer = kind(optimizer)
    if distributed == "outer":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    return model, optimizer


def train(model, optimizer, steps, is_shared=False):
    for step in steps:
        batch = random(8, 6, seed=step)
        inputs, targets = (batch.chunk(2)[hvd.rank()] if is_shared else batch).split([4, 2], 1)
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.param_groups[0]["lr"] *= 0.9  # As a scheduler of the outer optimizer does.
        optimizer.step()


def assert_trained(model, kind, steps):
    expected, optimizer = build(kind)
    train(expected, optimizer, range(steps))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-11, atol=1e-11)
    assert_same_on_all_ranks(model.state_dict())


def ahead_on_rank_0(kind, distributed):
    """Rank 0 has taken two steps that rank 1 knows nothing of."""
    model, optimizer = build(kind, seed=hvd.rank())
    if hvd.rank() == 0:
        train(model, optimizer, range(2))
    hvd.DistributedOptimizer(optimizer.inner if distributed == "inner" else optimizer, model.named_parameters())
    return model, optimizer


every_kind = pytest.mark.parametrize("kind", [Wrapper, Lookahead, Sharing, Clipping])
either_way = pytest.mark.parametrize("distributed", ["inner", "outer"])


@pytest.mark.ranks(2)
@every_kind
@either_way
def test_training_from_the_start(kind, distributed):
    model, optimizer = build(kind, distributed, hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    train(model, optimizer, range(5), is_shared=True)
    assert_trained(model, kind, 5)


@pytest.mark.ranks(2)
@every_kind
@either_way
def test_all_go_on_from_the_roots_state(kind, distributed):
    model, optimizer = ahead_on_rank_0(kind, distributed)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    train(model, optimizer, range(2, 7), is_shared=True)
    assert_trained(model, kind, 7)


@pytest.mark.ranks(2)
@every_kind
@either_way
def test_an_elastic_state_syncs_and_restores_both(kind, distributed):
    model, optimizer = ahead_on_rank_0(kind, distributed)
    state = hvd.elastic.TorchState(model, optimizer)
    state.sync()
    train(model, optimizer, range(2, 4), is_shared=True)
    state.commit()
    train(model, optimizer, range(20, 22), is_shared=True)
    state.restore()
    train(model, optimizer, range(4, 7), is_shared=True)
    assert_trained(model, kind, 7)


@pytest.mark.ranks(2)
def test_a_commit_between_passes_holds_the_gradients_of_an_inner_optimizer():
    weight = torch.nn.Parameter(torch.zeros(1))
    inner = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), backward_passes_per_step=2)
    state = hvd.elastic.TorchState(optimizer=Wrapper(inner), weight=weight)
    (weight * (1 + 2 * hvd.rank())).backward()
    state.commit()
    state.restore()
    (weight * 10).backward()
    state.optimizer.step()
    assert_same(weight.detach(), torch.tensor([-12.0]))


@pytest.mark.ranks(2)
def test_a_state_may_hold_the_inner_optimizer_too():
    model, optimizer = ahead_on_rank_0(Clipping, "inner")
    hvd.elastic.TorchState(model, optimizer, inner=optimizer.inner).sync()
    train(model, optimizer, range(2, 5), is_shared=True)
    assert_trained(model, Clipping, 5)
