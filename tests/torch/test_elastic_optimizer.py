"""DistributedOptimizer and SyncBatchNorm across a reset, which these tests make as elastic.run does."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn

import halay.torch as hvd
from halay._runtime import current
from halay.torch import _pairing
from halay.torch.elastic import TorchState
from horovod.common.exceptions import HostsUpdatedInterrupt
from tests.torch.overlap import forced_overlap
from tests.torch.training import assert_same_on_all_ranks, descend, leaf, random, seeded, sgd

PASSES = 3
LAST = 5 * PASSES


def network(norm):
    return nn.Sequential(nn.Linear(4, 6), norm(6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2)).double()


def build(op, seed=0):
    model = seeded(lambda: network(hvd.SyncBatchNorm), seed)
    options = {"op": op, "backward_passes_per_step": PASSES}
    return TorchState(
        model, hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters(), **options), n=0
    )


def loss_of(model, number, rank=0, size=1, op=hvd.Average):
    inputs, targets = random(12, 6, seed=number).chunk(size)[rank].split([4, 2], 1)
    return (model(inputs) - targets).square().sum() / (24 if op == hvd.Sum else 24 / size)


def train(state, op, end, commits=(), before=lambda moment: None):
    """`n` counts passes. Gradients are cleared only after a step, so stale ones would show."""
    while state.n < end:
        loss = loss_of(state.model, state.n, hvd.rank(), hvd.size(), op)
        with state.model[0].weight.register_hook(lambda grad: before("end of backward")):
            before("backward")
            loss.backward()
        state.n += 1
        if state.n % PASSES == 0:
            before("synchronize")
            state.optimizer.synchronize()
            with state.optimizer.skip_synchronize():
                before("step")
                state.optimizer.step()
            state.optimizer.zero_grad()
        if state.n in commits:
            state.commit()


def assert_equals_one_process(state):
    model = seeded(lambda: network(nn.BatchNorm1d))
    optimizer = sgd(model.parameters())
    for number in range(LAST):
        loss_of(model, number).backward()
        if (number + 1) % PASSES == 0:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(state.model.state_dict(), model.state_dict(), rtol=1e-10, atol=1e-10)
    assert_same_on_all_ranks(state.model.state_dict())


@contextlib.contextmanager
def undoing(state):
    with pytest.raises(hvd.HorovodInternalError):
        yield
        hvd.barrier()
    current.session.abort()
    state.restore()
    hvd.shutdown()


def fail_at(state, number, moment):
    def before(now):
        if (hvd.rank(), state.n, now) == (hvd.size() - 1, number, moment):
            current.session.abort()

    return before


@pytest.mark.ranks(3)
@pytest.mark.transports("memory", "gloo")
@pytest.mark.parametrize(("op", "commit"), [(hvd.Average, 6), (hvd.Average, 7), (hvd.Sum, 8)])
def test_a_failure_anywhere_in_a_step_and_a_newcomer_in_place_of_the_lost_rank(op, commit):
    for number, moment in [(10, "backward"), (11, "end of backward"), (12, "synchronize"), (12, "step")]:
        with forced_overlap() as sent:
            state = build(op)
            with undoing(state):
                train(state, op, LAST, [commit], fail_at(state, number, moment))
            assert sent
            hvd.init()
            newcomer = build(op, seed=1)  # On all, as their numbers must stay in step for the tests that follow.
            if hvd.rank() == 2:
                state = newcomer
            state.sync()
            sent.clear()
            train(state, op, LAST)
            assert sent
        assert_equals_one_process(state)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_the_size_changes_between_the_passes_of_a_step(op):
    state, is_leaving = build(op), hvd.rank() == 2
    with undoing(state):
        train(state, op, LAST, [4], fail_at(state, 5, "end of backward"))
    hvd.init([2] if is_leaving else [0, 1])
    state.sync()
    if is_leaving:  # It comes back as a newcomer that has stepped by itself, and stopped within a step.
        train(state, op, 10)
    else:
        train(state, op, 8)
        state.on_hosts_updated()
        with pytest.raises(HostsUpdatedInterrupt):
            state.check_host_updates()
    hvd.shutdown()
    hvd.init()
    state.sync()
    train(state, op, LAST)
    assert_equals_one_process(state)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_a_commit_between_passes_that_each_reduce(op):
    weight = leaf(0.0)
    state = TorchState(optimizer=descend(weight, op=op), weight=weight)
    (weight * (2 + 2 * hvd.rank())).sum().backward()
    state.commit()
    state.restore()
    state.sync()
    weight.sum().backward()
    state.optimizer.step()
    assert weight.item() == (-4 if op == hvd.Average else -8)


@pytest.mark.ranks(2)
def test_a_failed_reduction_is_never_committed():
    weight = leaf(0.0)
    state = TorchState(optimizer=descend(weight), n=0)
    with undoing(state):
        current.session.abort()
        weight.sum().backward()
        state.n = 1
        state.commit()
    assert state.n == 0


@pytest.mark.ranks(2)
def test_an_optimizer_outside_the_state_forgets_the_failure_and_lets_the_engine_go():
    weights = leaf(0.0), leaf(0.0)
    optimizer, engine = descend(*weights), weakref.ref(current.session.engines[0])
    with forced_overlap():
        for is_failing in (False, False, True, False, False):
            optimizer.zero_grad()
            if is_failing:
                hvd.barrier()
                current.session.abort()
            sum(weights).sum().backward()
            if is_failing:
                hvd.shutdown()
                hvd.init()
            else:
                optimizer.step()
    gc.collect()
    assert (weights[0].item(), engine()) == (-4, None)


@pytest.mark.ranks(2)
def test_optimizers_that_survivors_have_made_and_dropped_do_not_part_them_from_a_newcomer():
    weight = leaf(0.0)
    state = TorchState(optimizer=descend(weight), weight=weight)
    first = state.optimizer

    @hvd.elastic.run
    def replace_and_fail(state):
        if hvd.rank() == 0:
            state.optimizer = descend(weight)
        state.restore()

    @hvd.elastic.run
    def step(state):
        extra = leaf(0.0)
        for parameter, optimizer in [(weight, state.optimizer), (extra, descend(extra))]:
            (parameter * 2 * hvd.rank()).sum().backward()
            assert parameter.grad.item() == 1
            optimizer.step()

    replace_and_fail(state)
    assert state.optimizer is first
    assert len(set(hvd.allgather_object(_pairing._created[()]))) == 2
    step(state)
