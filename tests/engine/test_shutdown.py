import contextlib
import gc
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import halay.numpy as hvd
from halay._diagnosis.presence import presence
from tests.launch.jobs import wait_until


def is_watched():
    """The agent connects for the heartbeat a moment after the start, and then stays."""
    return Path("/proc/net/unix").read_text().count(f"{presence.address.pulse}\n") == 2


def resources():
    gc.collect()
    mappings = [line for line in psutil.Process().memory_maps(grouped=False) if "memfd:halay" in line.path]
    wait_until(is_watched)
    return len(os.listdir("/proc/self/fd")), threading.active_count(), len(mappings)


@pytest.mark.ranks(1, 3)
def test_shutdown_and_init_with_handles_outstanding():
    finished = hvd.allreduce_async(np.ones(2), name="all", op=hvd.Sum)
    unmatched = hvd.allreduce_async(np.ones(500_000), name=f"only {hvd.rank()}")
    hvd.barrier()
    hvd.shutdown()
    assert not hvd.is_initialized()
    with pytest.raises(ValueError, match="not been initialized"):
        hvd.allreduce(np.ones(1))
    hvd.init()

    assert hvd.synchronize(finished)[0] == hvd.size()
    if hvd.size() > 1:
        with pytest.raises(hvd.HorovodInternalError, match=f'"only {hvd.rank()}".*shutdown'):
            hvd.synchronize(unmatched)
    assert hvd.allreduce(np.ones(1), name="all", op=hvd.Sum) == hvd.size()


@pytest.mark.ranks(1, 3)
def test_nothing_is_left_after_shutdown():
    hvd.shutdown()
    before = resources()
    for _ in range(20):
        hvd.init()
        if hvd.size() > 1:
            hvd.add_process_set([0, 1])
        handle = hvd.allreduce_async(np.ones(1), name=str(hvd.rank()))
        hvd.barrier()
        assert resources()[2] > 0
        hvd.shutdown()
    assert hvd.poll(handle)
    assert resources() == before


@pytest.mark.ranks(3)
def test_shutdown_from_a_signal_handler_ends_every_wait(tmp_path):
    if hvd.rank() == 0:
        signal.signal(signal.SIGALRM, lambda *_: hvd.shutdown())
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    if hvd.rank() < 2:
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 \(.*\) called shutdown"):
            hvd.allreduce(np.ones(1))
        (tmp_path / "ended").touch()
    wait_until((tmp_path / "ended").exists)
    hvd.shutdown()
    hvd.init()
    assert hvd.allreduce(np.ones(1), op=hvd.Sum) == 3


@pytest.mark.slow
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("handler", ["interrupt", "shutdown"])
@pytest.mark.parametrize("call", ["blocking", "asynchronous"])
def test_a_signal_at_any_instant_leaves_nothing_stuck(handler, call):
    signals = []

    def on_signal(*details):
        signals.append(details[0])
        signal.default_int_handler(*details) if handler == "interrupt" else hvd.shutdown()

    signal.signal(signal.SIGALRM, on_signal)
    rng, data = random.Random(0), np.ones(1)
    for _ in range(300):
        signals.clear()
        with contextlib.suppress(KeyboardInterrupt, hvd.HorovodInternalError, ValueError):
            # Starts the progress thread, as threading.Thread.start() turns an interrupt into other errors.
            hvd.synchronize(hvd.allreduce_async(data))
            # Only one rank is hit, so that the other is never hit on its way out.
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3) * (hvd.rank() == 0))
            while not signals:  # Python drops an interrupt that strikes in a finalizer.
                hvd.allreduce_(data) if call == "blocking" else hvd.synchronize(hvd.allreduce_async(data))
        if hvd.is_initialized() and hvd.size() == 1:
            with contextlib.suppress(hvd.HorovodInternalError):
                hvd.barrier()
        hvd.shutdown()
        hvd.init()
    assert hvd.allreduce(data, op=hvd.Sum) == hvd.size()
