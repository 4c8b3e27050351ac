"""Every rank launches the calls of overlapping process sets in one order."""

import random
import time
from unittest import mock

import numpy as np
import pytest
import torch

import halay.numpy as host
import halay.torch as hvd
from halay._engine.launch_order import LaunchOrder, Turn
from halay._transport.devices.carriers import BackendCarrier
from tests.devices.path import on_device_path, restarted


def test_a_call_is_held_only_behind_another_set_s():
    order, started = LaunchOrder(), []
    turns = {
        name: Turn(name[0], name, lambda name=name: started.append(name)) for name in ["a1", "a2", "b1", "b2", "a3"]
    }
    for turn in turns.values():
        order.enter(turn)
    assert started == ["a1", "a2"] and order.ahead_of(turns["a3"]) is turns["b1"]
    order.leave(turns["a2"])
    assert started == ["a1", "a2"]
    order.leave(turns["a1"])
    assert started == ["a1", "a2", "b1", "b2"]
    order.leave(turns["b1"])
    order.leave(turns["b2"])
    assert started[-1] == "a3" and not order.holds_any()


@on_device_path(3)
def test_launches_follow_submission_across_sets():
    sets = [hvd.global_process_set, *map(hvd.add_process_set, ([0, 1], [1, 2], [0, 2]))]
    choices, delays = random.Random(0), random.Random(hvd.rank())
    launched, submitted, allreduce = [], [], BackendCarrier.allreduce

    def note(carrier, layouts, sources, targets):
        launched.extend(int(source) for source in sources)
        allreduce(carrier, layouts, sources, targets)

    with mock.patch.object(BackendCarrier, "allreduce", note):
        for number in range(80):
            process_set, blocks = choices.choice(sets), choices.random() < 0.2
            if process_set.included():
                time.sleep(delays.choice([0, 0, 0.003]))
                call = hvd.allreduce if blocks else hvd.allreduce_async
                submitted.append((number, call(torch.tensor(number), process_set=process_set)))
        results = [int(result() if callable(result) else result) for _, result in submitted]
    assert launched == results == [number for number, _ in submitted]


@on_device_path(3)
def test_an_unmatched_call_holds_up_neither_its_own_set_nor_host_memory():
    pair = hvd.add_process_set([0, 1])
    handle = hvd.allreduce_async(torch.ones(1), name="early") if hvd.rank() == 0 else None
    assert hvd.allreduce(torch.ones(1), name="later") == 1
    if pair.included():
        assert host.allreduce(np.ones(1), process_set=pair) == 1
    assert (handle or hvd.allreduce_async(torch.ones(1), name="early"))() == 1


@on_device_path(3)
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_a_held_call_says_what_it_waits_for(is_asynchronous):
    with restarted(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1" if hvd.rank() == 0 else "0"):
        pair = hvd.add_process_set([0, 1])
        call = (lambda *a, **k: hvd.allreduce_async(*a, **k)()) if is_asynchronous else hvd.allreduce
        if hvd.rank() == 0:
            early = hvd.allreduce_async(torch.ones(1), name="early")
            early._operation.is_watched = False  # As a gradient bucket is.
        if pair.included():
            held = 'its earlier allreduce "early" of ranks 0-2 to start.*same order'
            with pytest.raises(hvd.HorovodInternalError, match=held if hvd.rank() == 0 else "rank 0 .* stall time"):
                call(torch.ones(1), name="held", process_set=pair)
        if hvd.rank() != 0:
            hvd.allreduce(torch.ones(1), name="early")
        hvd.barrier()
