"""Ends a back end when its process set ends.

NCCL does not notice a dead peer. Its kernel waits for ever, and so does a host that reads the result.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from halay._config import THREAD_NAME
from halay._errors import HorovodInternalError, notice
from halay._transport.interface import ORDERLY, Fault, Transport
from halay._transport.torch_group import TorchGroup

_LOOK_SECONDS = 0.05
_DRAIN_SECONDS = 60.0
_DESTROY_SECONDS = 10.0
# A back end may see a broken connection before the transport knows whose fault it is.
_BLAME_SECONDS = 2.0

# A forked child drops its engines. If that freed a back end, it would wait for threads that the child lacks.
_in_use: set["WatchedGroup"] = set()


class WatchedGroup:
    def __init__(
        self,
        name: str,
        group: TorchGroup,
        store: Any,
        host: Transport,
        is_driven: Callable[[], bool],
        is_device_idle: Callable[[], bool],
    ) -> None:
        """While `is_driven`, a thread may still launch a call that the members have agreed on."""
        self._name = name
        self._group: TorchGroup | None = group
        self._store = store
        self._host = host
        self._is_driven = is_driven
        self._is_device_idle = is_device_idle
        self._look_now = threading.Event()
        self._thread = threading.Thread(target=self._watch, name=THREAD_NAME, daemon=True)
        _in_use.add(self)
        self._thread.start()

    def run(self, start: Callable[..., dist.Work], *arguments: Any) -> None:
        """On a GPU, `wait` without a time limit holds up the current stream and not the host."""
        group = self._group
        if group is None:
            raise self._explain("it has ended")
        try:
            start(group, *arguments).wait()
        except RuntimeError as error:
            raise self._explain(error) from error
        if group.has_cut_short:
            raise self._explain("it has ended")

    def wait_until_ended(self) -> None:
        """Call it after the transport's `abort`."""
        self._look_now.set()
        self._thread.join(_DRAIN_SECONDS + _DESTROY_SECONDS)

    def _explain(self, problem: object) -> Exception:
        _wait_while(lambda: self._host.fault() is None, _BLAME_SECONDS)
        fault = self._host.fault()
        return HorovodInternalError(f"The {self._name} back end failed: {problem}") if fault is None else Fault(*fault)

    def _watch(self) -> None:
        while (fault := self._host.fault()) is None:
            self._look_now.wait(_LOOK_SECONDS)
        # A member that leaves in good order first finishes what it has launched, and so can the others.
        is_orderly = fault[0] in ORDERLY and _wait_while(self._is_busy, _DRAIN_SECONDS)
        group, self._group = self._group, None
        assert group is not None
        if is_orderly:
            group.shut_down()
        else:
            # The calls have returned, so no error can reach a script that reads their results before its next call.
            if not self._is_device_idle():
                notice(f"a rank failed, so {self._name} is aborted. Its unfinished collectives give invalid results.")
            group.abort()
        _in_use.discard(self)

    def _is_busy(self) -> bool:
        return self._is_driven() or not self._is_device_idle()


def _wait_while(condition: Callable[[], bool], seconds: float) -> bool:
    """False if the time ran out."""
    deadline = time.monotonic() + seconds
    while condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True
