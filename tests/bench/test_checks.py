"""A contestant that is fast because it is wrong must not get a figure."""

import numpy as np
import pytest

from halay._bench.rank import WrongResult
from halay._bench.rank.allreduce import check_sum
from halay._bench.rank.backends import Backend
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


def test_an_optimizer_that_skips_the_exchange_is_caught(tmp_path):
    class Idle(Backend):
        rank, size = 0, 2

        def distribute(self, model, optimizer):
            return model, optimizer

    with pytest.raises(WrongResult, match="gradient of 0.weight"):
        TorchBlocks("conv", Idle(), Lockstep(tmp_path / "counters", 0, 1))


def test_the_models_are_those_that_the_docs_describe():
    weights = {name: sum(each.numel() for each in build().parameters()) for name, (build, _) in MODELS.items()}
    assert weights == {"conv": 21_840, "wide": 5_824_522, "deep": 839_690}
