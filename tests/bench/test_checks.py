"""A contestant that is fast because it is wrong must not get a figure."""

import numpy as np
import pytest
import torch

from halay._bench.collectives import EXCHANGES
from halay._bench.rank import WrongResult
from halay._bench.rank.allreduce import check_sum
from halay._bench.rank.backends import Backend
from halay._bench.rank.exchanges import TimedExchange
from halay._bench.rank.lockstep import Lockstep
from halay._bench.rank.torch_models import MODELS
from halay._bench.rank.torch_training import TorchBlocks


@pytest.mark.parametrize(
    ("count", "summed", "wrong"), [(1, slice(0), 0), (20_000, slice(-1), 19_999), (20_000, slice(None), None)]
)
def test_every_element_of_a_sum_is_checked(count, summed, wrong):
    values = np.empty(count, np.float32)

    def add_rank_one():
        values[summed] += values[summed] + 1

    if wrong is None:
        check_sum(add_rank_one, values, rank=0, size=2)
    else:
        with pytest.raises(WrongResult, match=f"element {wrong} "):
            check_sum(add_rank_one, values, rank=0, size=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [2, 7, 32])
def test_a_sum_of_16_bit_floats_is_exact_even_if_it_is_rounded_at_each_rank(dtype, size):
    values = np.empty(9000, np.float16 if dtype is torch.float16 else np.int16)
    tensor, inputs = torch.from_numpy(values).view(dtype), []
    for rank in range(size):
        with pytest.raises(WrongResult):
            check_sum(lambda: inputs.append(tensor.clone()), values, rank, size)
    check_sum(lambda: tensor.copy_(sum(inputs)), values, 0, size)


@pytest.mark.parametrize("name", EXCHANGES)
@pytest.mark.parametrize(("result", "cause"), [(np.resize, "element 0 of piece "), (lambda *_: np.ones(1), "shape")])
def test_a_collective_that_keeps_to_itself_is_caught(name, result, cause):
    class Idle(Backend):
        rank, size = 1, 2

        def bind_exchange(self, name, values, count):
            return lambda: result(values, count)

    with pytest.raises(WrongResult, match=cause):
        TimedExchange(name, 80_000, Idle(), None).check()


@pytest.mark.parametrize(
    ("model", "has_gradients", "cause"),
    [("conv", True, "gradient of 0.weight"), ("conv", False, "has not moved"), ("transformer", False, "has not moved")],
)
def test_an_optimizer_that_skips_the_exchange_is_caught(tmp_path, model, has_gradients, cause):
    class Idle(Backend):
        rank, size, keeps_whole_gradients = 0, 2, has_gradients

        def distribute(self, model, optimizer):
            return model, optimizer

    with pytest.raises(WrongResult, match=cause):
        TorchBlocks(model, Idle(), Lockstep(tmp_path / "counters", 0, 1))


def test_the_models_are_those_that_the_docs_describe():
    weights = {name: sum(each.numel() for each in model.build().parameters()) for name, model in MODELS.items()}
    assert weights == {"conv": 21_840, "wide": 5_824_522, "deep": 839_690, "transformer": 1_058_536}
