"""A script for two hosts. At each stage one rank freezes, and the other gives up as if a roster had told it to."""

import contextlib
import math
import os
import signal
import threading
import time
from unittest import mock

import numpy as np
import psutil

import halay.numpy as hvd
from halay._control.door import Door
from halay._runtime import hosts
from halay._transport import store
from halay._transport.between import alarms, gloo, transport
from halay._transport.interface import Cause

STAGES = {
    "probe": (Door, "open"),
    "link": (hosts, "_link"),
    "survey": (transport.BetweenHosts, "confer"),
    "store": (gloo, "connect_gloo"),
    "Gloo's connect": (store._SharedStore, "get"),
    "round": (hvd, "allreduce"),
    "transfer": (gloo.Gloo, "_wait"),
}
transports = []


def resources():
    return psutil.Process().num_threads(), psutil.Process().num_fds()


def left_over(usual):
    """A thread that has been joined may take a moment to go."""
    deadline = time.monotonic() + 5
    while any(more := [max(0, now - then) for now, then in zip(resources(), usual, strict=True)]):
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)
    return "{} threads, {} files".format(*more)


def train():
    hvd.init()
    hvd.allreduce(np.ones(3_000_000))


def freeze(*_, **__):
    time.sleep(0.05)  # What it has begun to send is then on its way.
    signal.raise_signal(signal.SIGSTOP)
    transports[-1].abort(Cause.DIED, rank)
    raise hvd.HorovodInternalError("thawed")


def be_frozen(stage):
    with contextlib.suppress(hvd.HorovodInternalError), mock.patch.object(*STAGES[stage], freeze):
        train()
    hvd.shutdown()


def give_up(stage):
    def abort():
        while len(transports) == earlier or peer.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        time.sleep(0.1)
        transports[-1].abort(Cause.DIED, 1 - rank)

    earlier = len(transports)
    roster = threading.Thread(target=abort)
    roster.start()
    try:
        train()
    except hvd.HorovodInternalError as error:
        text = str(error).partition(": ")[2]
    hvd.shutdown()
    roster.join()
    print(f"{stage}|{text}|{left_over(usual)}", flush=True)
    peer.resume()


def remember(self, *arguments, original=transport.BetweenHosts.__init__):
    original(self, *arguments)
    transports.append(self)


if __name__ == "__main__":
    # So that whatever waits for the frozen rank hangs the test.
    alarms._LINGER_SECONDS = alarms._SHORT_LINGER_SECONDS = math.inf
    transport.BetweenHosts.__init__ = remember
    train()
    rank = hvd.rank()
    peer = psutil.Process(hvd.allgather_object(os.getpid())[1 - rank])
    hvd.shutdown()
    usual = resources()
    for stage in STAGES:
        for frozen in (0, 1):
            (be_frozen if rank == frozen else give_up)(stage)
