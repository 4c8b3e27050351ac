"""shard=True: N ranks that each update a share equal one process on the joined batch."""

import collections
import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch import nn, optim

import halay.torch as hvd
from halay._engine.engine import Engine
from tests.devices.path import launches, on_device_path
from tests.torch import training
from tests.torch.training import assert_same_on_all_ranks, assert_values, descend, leaf, mlp, random, seeded

pytestmark = pytest.mark.ranks(3)
each_linear_op = pytest.mark.parametrize("op", [hvd.Average, hvd.Sum], ids=["Average", "Sum"])
compare = functools.partial(training.compare, shard=True)
adam = functools.partial(optim.AdamW, lr=0.02)


@contextlib.contextmanager
def collectives():
    kinds, run = collections.Counter(), Engine.run

    def count(self, request, *arguments):
        kinds[request.signature.kind.value] += 1
        return run(self, request, *arguments)

    with mock.patch.object(Engine, "run", count):
        yield kinds


def test_every_optimizer_that_is_allowed():
    names = ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
    makers = [
        functools.partial(getattr(optim, name), lr=0.02, foreach=each) for name in names for each in (False, True)
    ]
    makers += [training.sgd, functools.partial(adam, fused=True, amsgrad=True)]
    for make in makers:
        states = []

        def script(run, states=states):
            optimizer = run.optimizer()
            run.train(optimizer, range(3))
            optimizer.load_state_dict(optimizer.state_dict())
            run.train(optimizer, range(3, 7))
            states.append(optimizer.state_dict()["state"])

        assert compare(script, make_optimizer=make) == 0
        torch.testing.assert_close(*states)


@pytest.mark.parametrize("sizes", [[100_001], [7] * 2000, [1]], ids=["one large", "many small", "one element"])
def test_state_is_divided_evenly_and_a_step_takes_three_calls(sizes):
    parameters = [nn.Parameter(torch.zeros(size)) for size in sizes]
    frozen = nn.Parameter(torch.zeros(50_000), requires_grad=False)
    optimizer = hvd.DistributedOptimizer(optim.SGD([frozen, *parameters], lr=1, momentum=0.5), shard=True)
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = torch.full_like(parameter, hvd.rank())
        with collectives() as kinds:
            optimizer.step()
    assert kinds == {"barrier": 1, "reducescatter": 1, "allgather": 1}
    held = sum(state["momentum_buffer"].untyped_storage().nbytes() // 4 for state in optimizer.state.values())
    assert abs(held - sum(sizes) / hvd.size()) < 1
    assert torch.cat(parameters).eq(-2.5).all()


class Assorted(nn.Module):
    """Several dtypes and layouts, a scalar, an empty parameter, an unused one, and sparse gradients."""

    def __init__(self):
        super().__init__()
        self.layers, self.table = mlp(), nn.Embedding(5, 2, sparse=True).double()
        self.image = nn.Parameter(random(2, 3, 2, 2).to(memory_format=torch.channels_last))
        self.transposed, self.complex = nn.Parameter(random(4, 4).t()), nn.Parameter(random(5, dtype=torch.complex128))
        self.scalar, self.empty, self.unused = nn.Parameter(random()), leaf(), leaf(1, 2)

    def forward(self, inputs):
        extra = (self.image * random(2, 3, 2, 2, seed=1)).mean() + self.complex.abs().mean() + self.empty.sum()
        return self.layers(inputs @ self.transposed) * self.scalar + self.table((inputs[:, 0] > 0).long()) + extra


def train_assorted(**options):
    states = []

    def script(run):
        optimizer = run.optimizer()
        run.train(optimizer, range(2))
        for parameter in run.model.parameters():
            parameter.data = parameter.data.clone()
        run.train(optimizer, range(2))
        run.model.image.data = run.model.image.data.contiguous()
        run.train(optimizer, range(2))
        states.append([state["momentum_buffer"].to_dense() for state in optimizer.state_dict()["state"].values()])

    def make(parameters):
        return optim.SGD(parameters, lr=0.02, momentum=0.9)

    compare(script, Assorted, make, **options)
    single, spread = ({each.shape: each for each in state if each.numel()} for state in states)
    torch.testing.assert_close(spread, single, rtol=1e-2, atol=options.get("tolerance", 1e-10))


@pytest.mark.ranks(1, 3)
@pytest.mark.transports("memory", "gloo")
def test_assorted_parameters_whose_memory_changes():
    train_assorted()


def test_data_that_becomes_another_view_of_the_same_memory():
    weight = nn.Parameter(torch.zeros(3, 3))
    optimizer, expected = descend(weight, shard=True), torch.zeros(3, 3)
    for view in (lambda data: data, torch.t, torch.t, lambda data: data[:2], lambda data: data):
        weight.data, expected = view(weight.data), view(expected)
        weight.grad = random(*weight.shape, dtype=torch.float32)
        expected = expected - weight.grad
        optimizer.step()
        torch.testing.assert_close(weight.data, expected)


def test_every_rank_refuses_a_graph_from_before_the_step():
    weights = [leaf(1) for _ in range(hvd.size())]
    optimizer, stale = descend(*weights, shard=True), weights[0].square()
    sum(weights).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@on_device_path(3)
def test_on_a_device():
    with launches() as names:
        train_assorted()
        compare(clipping, make_optimizer=adam)
        compare(compression=hvd.Compression.fp16, tolerance=1e-3)
    assert {"reducescatter", "allgather_into"} <= set(names)


def test_on_a_process_set():
    pair = hvd.add_process_set([0, 2])
    if pair.included():
        train_assorted(process_set=pair)
    else:
        weight = leaf(1)
        optimizer = descend(weight, process_set=pair, shard=True)
        weight.sum().backward()
        optimizer.step()
        assert_values(weight, [0])


def test_compression_and_other_ops():
    class Doubling:
        def compress(self, tensor):
            return (tensor * 2).flatten(), tensor.shape

        def decompress(self, tensor, shape):
            return tensor.view(shape) / 2

    assert compare(compression=hvd.Compression.fp16, tolerance=1e-3) == 0
    assert compare(compression=Doubling()) == 5
    assert compare(gradient_predivide_factor=4) == 0
    for op, expected in ((hvd.Min, [-1, -2]), (hvd.Max, [-3, -6]), (hvd.Product, [-6, -48])):
        weight = leaf(0, 0)
        optimizer = descend(weight, op=op, shard=True)
        (weight * torch.tensor([1, 2]) * (hvd.rank() + 1)).sum().backward()
        optimizer.step()
        assert_values(weight, expected)


@each_linear_op
def test_groups_schedulers_thawing_closures_and_accumulation(op):
    def script(run):
        first, last = run.model[0], run.model[2]
        first.bias.requires_grad = False
        optimizer = run.optimizer([{"params": [first.weight], "lr": 0.1}, {"params": [first.bias]}])
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(6):
            if step == 2:
                first.bias.requires_grad = True
            if step == 4:
                optimizer.add_param_group({"params": last.parameters(), "weight_decay": 0.5})
            if step != 3:  # Gradients may also pile up across steps.
                run.model.zero_grad(set_to_none=step != 1)

            def closure(step=step):
                for number in range(1 + step % 3):
                    run.loss(10 * step + number).backward()
                return step

            if step % 2:
                assert optimizer.step(closure) == step
            else:
                closure()
                optimizer.step()
            if step < 4:
                scheduler.step()

    assert compare(script, make_optimizer=adam, op=op, backward_passes_per_step=2) == 0


def test_gradients_that_only_some_ranks_have():
    weights = [leaf(3, 3), leaf(3, 3), leaf(3, 3)]
    optimizer = hvd.DistributedOptimizer(optim.SGD(weights, lr=1, weight_decay=0.5), shard=True)
    for used in (0, 1):
        optimizer.zero_grad()
        if hvd.rank() == used:
            (3 * weights[used]).sum().backward()
        optimizer.step()
    assert_values(torch.stack(weights), [[0.5, 0.5], [0.5, 0.5], [3, 3]])


def clipping(run):
    optimizer, parameters = run.optimizer(), list(run.model.parameters())

    def horovods_form():
        optimizer.synchronize()
        nn.utils.clip_grad_norm_(parameters, 0.1)

    def replace():
        parameters[0].grad = parameters[0].grad.sign()

    edits = [
        lambda: nn.utils.clip_grad_norm_(parameters, 0.1),
        lambda: nn.utils.clip_grad_norm_(parameters, 0.1, foreach=True),
        lambda: nn.utils.clip_grad_value_(parameters, 0.01),
        lambda: [parameter.grad.data.clamp_(-0.01, 0.01) for parameter in parameters],
        lambda: parameters[1].grad.numpy().clip(0, 0.01, out=parameters[1].grad.numpy()),
        lambda: hvd.rank() == 1 and parameters[2].grad.norm(),
        lambda: None,
        horovods_form,
        replace,
    ]
    for step, edit in enumerate(edits * 2):
        optimizer.zero_grad()
        run.loss(step).backward()
        edit()
        skips = step >= len(edits) or edit in (horovods_form, replace)
        with optimizer.skip_synchronize() if skips else contextlib.nullcontext():
            optimizer.step()
        assert {type(parameter.grad) for parameter in parameters} == {torch.Tensor}


@each_linear_op
@pytest.mark.transports("memory", "gloo")
def test_whoever_uses_a_gradient_gets_the_whole(op):
    assert compare(clipping, op=op) == 16


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_makes_all_skip(fused):
    def script(run):
        optimizer, scaler = run.optimizer(), torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            overflows = step == 1 and (run.ranks is None or hvd.rank() == 1)
            scaler.scale(run.loss(step) * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15

    compare(script, lambda: mlp().float(), functools.partial(adam, fused=fused), tolerance=1e-5)


def test_step_hooks_see_whole_gradients_and_final_weights():
    seen = []

    def script(run):
        optimizer, weight = run.optimizer(), run.model[0].weight
        optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.clone()))
        optimizer.register_step_post_hook(lambda *_: seen.append(weight.detach().clone()))
        run.train(optimizer, range(2))

    compare(script)
    assert len(seen) == 8
    torch.testing.assert_close(seen[:4], seen[4:])


@each_linear_op
def test_two_optimizers_of_the_same_parameters(op):
    def script(run):
        older, newer = run.optimizer(), run.optimizer(run.model[0].parameters())
        for optimizer in (older, newer, older):
            run.model.zero_grad()
            run.loss(0).backward()
            optimizer.step()

    compare(script, op=op)


def test_a_lone_look_while_the_others_are_elsewhere_raises():
    weight = leaf(0)
    optimizer = descend(weight, shard=True)
    (weight * hvd.rank()).sum().backward()
    if hvd.rank() == 0:
        with pytest.raises(RuntimeError, match=r"Call optimizer.synchronize\(\) on every rank"):
            weight.grad.norm()
    hvd.barrier()
    assert_values(weight.grad, [1])
    optimizer.step()
    assert_values(weight, [-1])


@pytest.mark.parametrize("passes_elsewhere", [1, 2])
def test_a_look_at_another_backward_than_the_others_raises(passes_elsewhere):
    weight = leaf(0)
    optimizer = descend(weight, shard=True)
    with pytest.raises(hvd.MismatchError, match=r"used after 1 backward\(\) call\(s\) on one rank"):
        for _ in range(passes_elsewhere if hvd.rank() else 2):
            weight.sum().backward()
            if hvd.rank() == 0:
                weight.grad.norm()
        optimizer.step()
    assert_values(weight, [0])


@pytest.mark.slow
def test_compiled_code():
    def script(run):
        optimizer, forward = run.optimizer(), torch.compile(run.model, backend="aot_eager")
        clip = torch.compile(lambda: nn.utils.clip_grad_norm_(run.model.parameters(), 0.1), backend="eager")
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for number in range(4):
            optimizer.zero_grad()
            run.loss(number, forward).backward()
            if number > 1:
                clip()
            step()

    assert compare(script) == 2


@pytest.mark.transports("memory", "gloo")
def test_join():
    def train(**options):
        model = seeded(mlp)
        optimizer = hvd.DistributedOptimizer(adam(model.parameters()), **options)
        for counts in ([2, 5, 3], [2, 2, 2], [3, 0, 1]):
            for step in range(counts[hvd.rank()]):
                optimizer.zero_grad()
                model(random(3, 4, seed=step + 10 * hvd.rank())).square().mean().backward()
                if step == 3:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
            last = hvd.join()
            hvd.broadcast_parameters(model.state_dict(), last)
            hvd.broadcast_optimizer_state(optimizer, last)
        return model.state_dict(), optimizer.state_dict()["state"]

    sharded = train(shard=True)
    torch.testing.assert_close(sharded, train(), rtol=1e-11, atol=1e-11)
    assert_same_on_all_ranks(sharded)


@pytest.mark.ranks(1)
def test_refused_optimizers():
    class Normalizing(optim.SGD):
        def step(self):
            pass

    class Preset(optim.Adam):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.1)

    weights = [nn.Parameter(torch.zeros(2, 2))]
    kinds = [getattr(optim, name, optim.LBFGS) for name in ("LBFGS", "Adafactor", "Muon", "SparseAdam")]
    for kind in (*kinds, Normalizing):
        with pytest.raises(ValueError, match=f"That of {kind.__name__} is not known to be one"):
            hvd.DistributedOptimizer(kind(weights), shard=True)
    with pytest.raises(ValueError, match="Use shard=True or op=hvd.Adasum"):
        descend(*weights, op=hvd.Adasum, shard=True)
    with pytest.raises(ValueError, match="differentiable"):
        hvd.DistributedOptimizer(optim.SGD(weights, differentiable=True), shard=True)
    hvd.DistributedOptimizer(Preset(weights), shard=True)


def test_refused_parameters():
    memory, is_odd = torch.zeros(4, 4), hvd.rank() == 1
    for parameters, text in [
        ([memory[:, :2] if is_odd else torch.zeros(4, 2)], "a view with gaps"),
        ([memory[:2], memory[1:]], "share memory"),
        ([memory.t() if is_odd else memory], "in the order"),
        ([torch.zeros(2 + is_odd)], r"has shape \(3,\)"),
    ]:
        optimizer = descend(*map(nn.Parameter, parameters), shard=True)
        with pytest.raises((ValueError, hvd.MismatchError), match=text):
            optimizer.step()
