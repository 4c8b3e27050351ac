"""Which buckets the optimizer sends between hosts, and Horovod's variables for them."""

import os
import time
from unittest import mock

import pytest
import torch

import halay.torch as hvd
from halay._engine.engine import Engine
from halay._plan.fusion import fuse
from halay._runtime import timing
from halay._timing.tally import Tally
from tests.timing.traces import Timeline

pytestmark = [pytest.mark.ranks(3), pytest.mark.transports("gloo")]


def train(**variables):
    """Twelve layers of 256 KiB. Gives the last step's buckets, and how many had left before its last gradient."""
    weights = [torch.ones(1 << 16, requires_grad=True) for _ in range(12)]
    named = [(f"w{index}", weight) for index, weight in enumerate(weights)]
    sent, early, submit = [], [], Engine.submit

    def note(engine, request, *arguments, **keywords):
        sent.extend([request.signature] * ("bucket" in request.name))
        return submit(engine, request, *arguments, **keywords)

    weights[0].register_hook(lambda _: early.append(len(sent)))
    small = mock.patch("halay._plan.buckets._SMALLEST", 1 << 18)
    with small, mock.patch.dict(os.environ, variables), mock.patch.object(Engine, "submit", note):
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 0), named)
        for _ in range(3):
            sent.clear()
            optimizer.zero_grad()
            x = hvd.rank() + 1.0
            for weight in weights:
                x = x * weight
            x.sum().backward()
            optimizer.step()
            assert all((weight.grad == 2).all() for weight in weights)
    return sent, early[-1]


def test_buckets_leave_early_and_rank_0_logs_its_plan_once(tmp_path):
    log = tmp_path / f"{hvd.rank()}.csv"
    sent, early = train(HOROVOD_AUTOTUNE_LOG=str(log))
    assert len(sent) == early == 5
    assert len(list(fuse(sent, True))) == 5
    assert log.exists() == (hvd.rank() == 0)
    if hvd.rank() == 0:
        rows = [f"1,{number},524288,w{13 - 2 * number} w{12 - 2 * number}" for number in range(1, 6)]
        assert log.read_text().splitlines() == ["plan,bucket,bytes,gradients", *rows]


def test_the_profile_and_the_timeline_name_the_tensors_of_a_bucket(tmp_path):
    tally = Tally(time.monotonic())
    with (
        mock.patch.object(timing._keeper.books, "tally", tally),
        mock.patch("halay._timing.tally._REPORTED_BY_MOVING", 99),
    ):
        hvd.start_timeline(tmp_path / "t.json")
        train()
        hvd.stop_timeline()
        costs = {cost.title: (cost.calls, cost.size) for cost in tally.costliest() if "plan" not in cost.title}
    # Once in each step, whether in a bucket or in the closing call.
    assert costs == {f"allreduce w{index}": (3, 3 << 18) for index in range(12)}
    for calls in Timeline(tmp_path / "t.json").calls.values() if hvd.rank() == 0 else ():
        assert [call.args["names"] for call in calls if call.name.endswith("bucket 1")] == ["w11, w10"] * 2


@pytest.mark.parametrize(("lowest", "count"), [("300000", 10), ("0", 0)])
def test_the_lowest_threshold_holds_and_a_log_that_fails_does_no_harm(lowest, count, tmp_path):
    threshold = ["", lowest, str(1 << 40)][hvd.rank()]
    assert len(train(HOROVOD_FUSION_THRESHOLD=threshold, HOROVOD_AUTOTUNE_LOG=str(tmp_path))[0]) == count


def test_one_rank_with_a_bad_threshold_stops_all():
    with pytest.raises((ValueError, hvd.MismatchError), match="HOROVOD_FUSION_THRESHOLD is '64M'. Set it"):
        train(HOROVOD_FUSION_THRESHOLD="64M" if hvd.rank() == 1 else "")
    hvd.barrier()  # Or rank 1 might leave before it has told the others.
