"""What TorchState commits, restores and syncs."""

import copy
import pickletools

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import halay.torch as hvd
from halay._elastic import checkpoint_contents
from halay.torch.elastic import ElasticSampler, TorchState
from halay.torch.elastic import state as handlers
from tests.torch.training import assert_same, assert_same_on_all_ranks, leaf, mlp, random, seeded, sgd


def build(seed):
    """Two models and optimizers, a scheduler and a scaler."""
    first, second = seeded(lambda: (nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), nn.Linear(3, 1)), seed)
    adam, other = optim.Adam(first.parameters(), lr=0.1), sgd(second.parameters())
    stages = [lr_scheduler.LambdaLR(adam, lambda step: 1 / (step + 1)), lr_scheduler.MultiStepLR(adam, [2])]
    scheduler = lr_scheduler.SequentialLR(adam, stages, [2])
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    return TorchState(first, adam, heads=[second], others={"sgd": other}, scheduler=scheduler, scaler=scaler, step=0)


def train(state, steps):
    for _ in range(steps):
        loss = state.heads[0](state.model(random(5, 4, seed=state.step).float())).square().mean()
        state.scaler.scale(loss).backward()
        for optimizer in (state.optimizer, state.others["sgd"]):
            state.scaler.step(optimizer)
            optimizer.zero_grad()
        state.scaler.update()
        state.scheduler.step()
        state.step += 1
    return outcome(state)


def outcome(state):
    rate, scale = state.optimizer.param_groups[0]["lr"], state.scaler.get_scale()
    return copy.deepcopy([state.model.state_dict(), state.heads[0].state_dict(), rate, scale, state.step])


def test_training_after_a_restore_is_as_if_nothing_had_happened():
    expected, state = train(build(0), 6), build(0)
    model = state.model
    train(state, 3)
    state.save()
    for _ in range(2):
        train(state, 2)
        state.scaler.scale(state.heads[0](model(torch.ones(2, 4))).sum()).backward()
        state.scaler.unscale_(state.optimizer)
        state.restore()
        assert_same(train(state, 3), expected)
        state.restore()
    assert state.model is model


@pytest.mark.ranks(2)
def test_a_newcomer_with_an_empty_optimizer_goes_on_as_rank_0():
    state = build(hvd.rank())
    train(state, 3 * (hvd.rank() == 0))
    state.sync()
    assert_same(train(state, 3), train(build(0), 6))


def test_a_checkpoint_holds_it_all_and_no_class_of_torch_or_halay():
    state, fresh = build(0), build(1)
    train(state, 3)
    state.save()
    pack = checkpoint_contents.take(state)
    expected = train(state, 3)
    state.save()
    packed = pack()
    assert checkpoint_contents.put(fresh, packed) is None
    assert_same(train(fresh, 3), expected)
    words = {str(argument) for _, argument, _ in pickletools.genops(packed.outline)}
    assert not [word for word in words if word.startswith(("torch", "halay.", "numpy"))]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).view(2, 3).T.bfloat16(),
        torch.tensor(True),
        torch.zeros(0, 2),
        torch.tensor([1 + 2j]).conj(),
        torch.eye(3).to_sparse(),
        leaf(1.0, 2.0) * 2,
    ],
    ids=["bfloat16", "0-d", "empty", "conjugate", "sparse", "with a graph"],
)
def test_tensors_among_the_values(tensor):
    state, fresh = TorchState(log={"last": [tensor]}), TorchState(log=None)
    assert checkpoint_contents.put(fresh, checkpoint_contents.take(state)()) is None
    assert_same(fresh.log["last"][0], tensor.detach())


def test_a_bare_parameter_stays_in_its_optimizer():
    weight = leaf(1.0)
    state = TorchState(optimizer=optim.SGD([weight], lr=1), weight=weight)
    weight.sum().backward()
    state.optimizer.step()
    state.restore()
    assert state.weight is weight
    assert (weight.item(), weight.grad) == (1, None)


def test_moments_keep_their_precision():
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimizer = sgd([weight])
    optimizer.state[weight]["momentum_buffer"] = torch.tensor([1.001])
    TorchState(optimizer=optimizer).restore()
    assert_same(optimizer.state[weight]["momentum_buffer"], torch.tensor([1.001]))


def test_a_group_that_was_added_after_the_commit_is_undone():
    state = TorchState(optimizer=sgd([leaf(1.0)]))
    state.optimizer.add_param_group({"params": [leaf(2.0)]})
    state.restore()
    assert len(state.optimizer.param_groups) == 1


def test_a_lazy_model_must_be_called_first():
    with pytest.raises(ValueError, match="Call the model once"):
        TorchState(nn.LazyLinear(2))


@pytest.mark.ranks(2)
def test_a_model_that_is_assigned_later_is_tracked():
    state, other = TorchState(mlp(), best=None), seeded(mlp, hvd.rank())
    state.model = other
    nn.init.zeros_(other[0].weight)
    state.restore()
    assert state.model is other
    assert_same(other.state_dict(), seeded(mlp, hvd.rank()).state_dict())

    @hvd.elastic.run
    def replace_and_fail(state):
        state.model = mlp()
        state.restore()
        if hvd.rank() == 0:
            state.best = seeded(mlp, 7)
        state.sync()

    replace_and_fail(state)
    assert state.model is other
    assert_same([other.state_dict(), state.best.state_dict()], [seeded(mlp, seed).state_dict() for seed in (0, 7)])


@pytest.mark.ranks(2)
def test_names_pair_the_parameters_of_optimizers():
    named = {"a": leaf(1.0), "b": leaf(1.0, 1.0)}
    optimizer = hvd.DistributedOptimizer(sgd(list(named.values())[:: 1 - 2 * hvd.rank()]), named.items())
    if hvd.rank() == 0:
        optimizer.state.update({weight: {"momentum_buffer": weight.detach() * 3} for weight in named.values()})
    TorchState(optimizer=optimizer).sync()
    assert [optimizer.state[weight]["momentum_buffer"].tolist() for weight in named.values()] == [[3], [3, 3]]


@pytest.mark.ranks(2)
def test_states_that_differ_are_named():
    extra = hvd.rank()
    for state, text in [
        (TorchState(nn.Linear(2 + extra, 1)), r'"weight" has shape \(1, 3\) here, and \(1, 2\) there'),
        (TorchState(optimizer=[optim.SGD, optim.Adam][extra]([leaf(1.0)], lr=1)), "Adam here, and SGD there"),
        (TorchState(thing=[mlp(), leaf(1.0)][extra]), "a parameter here, and a model there"),
    ]:
        with pytest.raises(hvd.HorovodInternalError, match=text):
            state.sync()


@pytest.mark.ranks(2)
def test_a_sync_shares_out_the_rest_of_the_epoch_in_rank_0s_order():
    sampler = ElasticSampler(range(10), seed=hvd.rank())
    state = TorchState(sampler=sampler)
    sampler.record_batch(0, 2 * (hvd.rank() == 0))
    state.sync()
    assert list(sampler) == [[1, 7, 0], [6, 3, 5]][hvd.rank()]


class Tally:
    count = 0


class TallyHandler(handlers.StateHandler):
    def __init__(self, value):
        super().__init__(value)
        self.save()

    def save(self):
        self.saved = self.value.count

    def restore(self):
        self.value.count = self.saved

    def sync(self):
        self.value.count = hvd.broadcast_object(self.value.count)


class OwnModelHandler(handlers.ModelStateHandler):
    syncs = 0

    def sync(self):
        OwnModelHandler.syncs += 1
        super().sync()


@pytest.mark.ranks(2)
def test_a_script_registers_its_own_handlers():
    before, syncs = handlers.get_handler_registry(), OwnModelHandler.syncs
    handlers.set_handler_registry([(Tally, TallyHandler), (nn.Module, OwnModelHandler), *before])
    try:
        state = TorchState(seeded(mlp, hvd.rank()), tally=Tally())
        only_model, fresh = TorchState(seeded(mlp, 3)), TorchState(mlp())
    finally:
        handlers.set_handler_registry(before)
    state.tally = tally = Tally()
    tally.count = 5 + hvd.rank()
    state.sync()
    tally.count += 1
    nn.init.normal_(state.model[0].weight)
    state.restore()
    assert (state.tally, tally.count, OwnModelHandler.syncs) == (tally, 5, syncs + 1)
    assert_same(state.model.state_dict(), seeded(mlp).state_dict())
    assert_same_on_all_ranks(state.model.state_dict())

    with pytest.raises(TypeError, match="TallyHandler has its own save"):
        checkpoint_contents.check_exportable(state)
    checkpoint_contents.check_exportable(only_model)
    assert checkpoint_contents.put(fresh, checkpoint_contents.take(only_model)()) is None
    assert_same(fresh.model.state_dict(), only_model.model.state_dict())
