"""Streams and events for the CPU, which record what a GPU would do and tell where it could go wrong.

Each stream has a vector clock. Two uses of one storage race, unless both only read or events order one after the other.
"""

import collections
import contextlib
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from halay._transport.devices import streams
from halay._transport.torch_group import TorchGroup

_READ_ON_THE_HOST = ("_local_scalar_dense", "nonzero", "equal")


class Stream:
    def __init__(self, name):
        self.name = name if isinstance(name, str) else "Halay's"
        self.clock = collections.Counter()

    def wait_event(self, event):
        self.clock |= event.clock


class Device:
    def __init__(self):
        self.problems = []
        self.host_waits = []
        self._default = Stream("default")
        self._thread = threading.local()
        self._lock = threading.RLock()
        # By storage: the last read and the last write of each stream, who made it, and whom it is recorded for.
        self._uses = collections.defaultdict(dict)
        self._makers = {}
        self._recorded = set()
        self._kept = []

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default)

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self._thread.stream = self.current_stream(), stream
        try:
            with _Watching(self):
                yield
        finally:
            self._thread.stream = previous

    def use(self, tensor, writes, operation):
        storage, stream = self._key(tensor), self.current_stream()
        if not storage:
            return
        with self._lock:
            for (other, has_written), time in self._uses[storage].items():
                if (writes or has_written) and stream.clock[other] < time:
                    self.problems.append(f"{operation} on the {stream.name} stream races with the {other.name} stream")
            if self._makers.setdefault(storage, stream) is not stream and (storage, stream) not in self._recorded:
                self.problems.append(f"{operation} on the {stream.name} stream uses memory that could be reused")
            stream.clock[stream] += 1
            self._uses[storage][stream, writes] = stream.clock[stream]

    def record_stream(self, tensor, stream):
        self._recorded.add((self._key(tensor), stream))

    def _key(self, tensor):
        if tensor.layout is not torch.strided:
            return 0
        self._kept.append(tensor.untyped_storage())  # So that no address comes twice.
        return self._kept[-1].data_ptr()


class _Watching(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        results = operation(*arguments, **keywords or {})
        if operation.overloadpacket.__name__ in _READ_ON_THE_HOST:
            self._device.host_waits.append(str(operation))
        if not operation.is_view:
            given = dict(zip((a.name for a in operation._schema.arguments), arguments, strict=False)) | (keywords or {})
            for argument in operation._schema.arguments:
                for tensor in _tensors(given.get(argument.name)):
                    self._device.use(tensor, bool(argument.alias_info and argument.alias_info.is_write), operation)
            for tensor in _tensors(results):
                self._device.use(tensor, True, operation)
        return results


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def simulated():
    """Yields the device. The calling thread is on a stream that is not the default one, as a script's may be."""
    device, start = Device(), TorchGroup._start

    class Event:
        def record(self, stream):
            self.clock = stream.clock.copy()

        def query(self):
            return True

        def synchronize(self):
            device.host_waits.append("Event.synchronize")

    def start_and_note(group, operation, *arguments):
        for position, tensor in enumerate(_tensors(arguments)):
            device.use(tensor, position == 0, operation)
        with _disable_current_modes():  # Gloo's own threads would inherit the mode.
            return start(group, operation, *arguments)

    interface = {
        **{"Stream": Stream, "Event": Event, "current_stream": device.current_stream, "stream": device.stream},
        **{"empty_cache": None, "synchronize": lambda *_: device.host_waits.append("synchronize")},
    }
    streams.own_stream.cache_clear()
    try:
        with (
            mock.patch.multiple(torch.cpu, create=True, **interface),
            mock.patch.object(torch.Tensor, "record_stream", lambda *both: device.record_stream(*both)),
            mock.patch.object(TorchGroup, "_start", start_and_note),
            device.stream(Stream("caller's")),
        ):
            yield device
    finally:
        streams.own_stream.cache_clear()
