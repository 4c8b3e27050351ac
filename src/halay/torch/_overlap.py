"""Sends buckets of gradients while backward() still runs, where a link or a device can carry them meanwhile.

Buckets are a bet that this step is like the last ones. The closing call at the end of backward() is made as without
them: it alone checks that the ranks are at the same step, and it carries whatever the buckets got wrong or left out.

Two rules keep the ranks' buckets paired, whatever each rank's script does:

- Between two closing calls that succeed, every rank sends every bucket once. After one that fails or is withdrawn,
  the buckets count as sent, though their contents are void.
- The plan changes only after a closing call that no rank missed by having joined.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from halay._api import bucket_log, calls
from halay._api.gradient_options import Reduction
from halay._api.signatures import Form
from halay._config import read_bucket_limit
from halay._engine.engine import Engine
from halay._plan.buckets import divide
from halay._request import Kind, Payloads, ReduceOp
from halay._runtime import current
from halay._transport.devices.streams import interface_of, record
from halay.torch._bucket import Bucket, Shipment
from halay.torch._compat import current_backward, current_node, runs_eagerly
from halay.torch._tensors import adapter

# The plan is made anew after 1, 2, 4, ... closing calls, and from then on after every so many.
_REVIEW_EVERY = 32
# In place of a gradient's position in backward(). The ranks take the maximum.
_UNSEEN, _IRREGULAR = -1, 1 << 30

# Kept by what pairs the calls, and not by optimizer: one that a single rank restores from a file must find the plan.
_overlaps: "weakref.WeakKeyDictionary[Engine, dict[tuple[str, int, float], Overlap]]" = weakref.WeakKeyDictionary()


def overlap_for(reduction: Reduction, label: str) -> "Overlap | None":
    session, set_id = current.session, reduction.process_set.process_set_id
    if session is None or set_id is None:
        return None
    engine = session.engines.get(set_id)
    if engine is None or len(engine.members) == 1:
        return None
    if engine not in _overlaps:
        # A failed bucket's error holds its engine, which would keep the entry for ever.
        for ended in [other for other in _overlaps if other not in session.engines.values()]:
            del _overlaps[ended]
    known, key = _overlaps.setdefault(engine, {}), (label, reduction.op, reduction.predivide)
    if key not in known:
        known[key] = Overlap(label)
    known[key].note_job(engine.joins, len(session.ranks))
    return known[key]


def is_worthwhile(engine: Engine, parameters: Sequence[Tensor]) -> bool:
    """On one host's CPU, starting early would only take a core from backward(). Every rank gets the same answer."""
    if any(map(adapter.is_on_device, parameters)):
        # Device calls start in one order across process sets, so an unmatched bucket would hold up another set's.
        # And against torch.distributed's own calls in backward() a bucket has no order, on which NCCL can deadlock.
        has_other_groups = torch.distributed.is_available() and torch.distributed.is_initialized()
        return len(current.require_session().ranks) == 1 and not has_other_groups
    return engine.members.spans_hosts


class Overlap:
    def __init__(self, label: str) -> None:
        self.is_active = True
        self._label = label
        self._plan: list[Bucket] = []
        self._shipments: list[Shipment] = []
        self._joins = 0
        # How many the job has, and had when the plan was made.
        self._process_sets = self._planned_process_sets = 0
        # Autograd has a thread for each device.
        self._sending = threading.Lock()
        # In this pass: the gradients that have come, in order, and those that each bucket still lacks.
        self._arrived: dict[str, None] = {}
        self._awaited: list[set[str]] = []
        self._bucket_of: dict[str, int] = {}
        # In this pass: the streams on which gradients were computed, each with its device.
        self._streams: set[tuple[torch.device, Any]] = set()
        # Since the last review: the latest order, and the gradients that did not come exactly once in every pass.
        self._order: dict[str, None] = {}
        self._irregular: set[str] = set()
        self._closings = 0
        self._next_review = 1

    def note_job(self, joins: int, process_sets: int) -> None:
        self._process_sets = process_sets
        if joins != self._joins:  # A join completes all that was in flight.
            self._joins = joins
            self._shipments = []
            self._begin_pass()

    def note_gradient(self, name: str, parameters: Mapping[str, Tensor], reduction: Reduction) -> None:
        """From a parameter's post-accumulate hook, in a backward() that will end with a closing call."""
        node = current_node()
        if node is None:  # Compiled autograd runs no nodes, so nothing tells when a gradient is final.
            return
        if name in self._arrived:
            self._irregular.add(name)
        self._arrived[name] = None
        if name not in self._bucket_of or self._process_sets != self._planned_process_sets:
            return
        if adapter.is_on_device(parameters[name]):
            device = parameters[name].device
            self._streams.add((device, interface_of(device).current_stream(device)))
        self._awaited[self._bucket_of[name]].discard(name)
        if not self._is_next_bucket_full():
            return

        # The script's own hooks on this parameter may yet edit the gradient, and one on the node runs after them.
        @runs_eagerly
        def send(*gradients: object) -> None:
            hook.remove()
            # `send_rest` meets the same error, where the other ranks are told of it.
            with self._sending, contextlib.suppress(Exception):
                while self._is_next_bucket_full():
                    self._send_next(parameters, reduction)

        hook = node.register_hook(send)

    def send_rest(self, names: Sequence[str], parameters: Sequence[Tensor], reduction: Reduction) -> set[str]:
        """Before the closing call. Returns the parameters whose gradients have left as they are now."""
        if not self.is_active:
            return set()
        by_name = dict(zip(names, parameters, strict=True))
        if self._arrived:
            self._order = self._arrived
            self._irregular.update(name for name in names if name not in self._arrived or not _is_dense(by_name[name]))
        self._begin_pass()
        # Numbers rise, so those of nested calls are above this one's, and those of earlier calls below it.
        now = current_backward()
        void = sum(now < 0 or shipment.backward < now for shipment in self._shipments)
        while len(self._shipments) < len(self._plan):
            self._send_next(by_name, reduction)
        return {name for shipment in self._shipments[void:] for name in shipment.unchanged(by_name)}

    def receive(self, engine: Engine, closing: Payloads) -> dict[str, Tensor]:
        """After a closing call that succeeded, and which every rank therefore made after sending its buckets."""
        shipments, self._shipments = self._shipments, []
        return {name: result for shipment in shipments for name, result in shipment.receive(engine, closing).items()}

    def review(
        self,
        engine: Engine,
        names: Sequence[str],
        parameters: Sequence[Tensor],
        forms: Sequence[Form],
        reduction: Reduction,
    ) -> None:
        """After a closing call that every rank made. That has shown their names and forms to be the same."""
        self._closings += 1
        if self._closings < self._next_review and self._process_sets == self._planned_process_sets:
            return
        self._next_review = self._closings + min(self._closings, _REVIEW_EVERY)
        self._planned_process_sets = self._process_sets
        # A bucket travels as one tensor, which would change the result of Adasum.
        self.is_active = reduction.op != ReduceOp.Adasum and is_worthwhile(engine, parameters)
        self._plan = self._agree_on_plan(names, parameters, forms, reduction) if self.is_active else []
        self._bucket_of = {name: index for index, bucket in enumerate(self._plan) for name in bucket.shapes}
        self._order, self._irregular = {}, set()
        self._begin_pass()

    def _agree_on_plan(
        self, names: Sequence[str], parameters: Sequence[Tensor], forms: Sequence[Form], reduction: Reduction
    ) -> list[Bucket]:
        seen = {name: place for place, name in enumerate(self._order)} | dict.fromkeys(self._irregular, _IRREGULAR)
        # Each rank has its own devices, so they are known by their order.
        own_devices = list(dict.fromkeys(parameter.device for parameter in parameters))
        rows = [[seen.get(name, _UNSEEN) for name in names], [own_devices.index(p.device) for p in parameters]]
        label = f"{self._label}, bucket plan"
        with calls.Preparing(Kind.ALLREDUCE, label, reduction.process_set):
            own_limit = read_bucket_limit()
        # Where the ranks' limits differ, the lowest holds.
        survey = torch.tensor([-own_limit, *rows[0], *rows[1]], dtype=torch.int32, device="cpu")
        calls.allreduce(adapter, [survey], True, label, ReduceOp.Max, 1.0, 1.0, reduction.process_set).run()
        agreed = survey.tolist()
        limit, places, devices = -agreed[0], agreed[1 : 1 + len(names)], agreed[1 + len(names) :]

        regular = sorted((i for i, place in enumerate(places) if _UNSEEN < place < _IRREGULAR), key=places.__getitem__)
        dtypes = [cast(torch.dtype, dtype) for dtype, _ in forms]
        sizes = [dtypes[i].itemsize * math.prod(forms[i][1]) for i in regular]
        plan = []
        for number, members in enumerate(divide(sizes, [(dtypes[i], devices[i]) for i in regular], limit), 1):
            first, shapes = regular[members[0]], {names[regular[m]]: forms[regular[m]][1] for m in members}
            plan.append(Bucket(f"{self._label}, bucket {number}", dtypes[first], parameters[first].device, shapes))
        bucket_log.log_plan([bucket_log.LoggedBucket(bucket.size, list(bucket.shapes)) for bucket in plan])
        return plan

    def _begin_pass(self) -> None:
        self._arrived = {}
        self._streams = set()
        self._awaited = [set(bucket.shapes) for bucket in self._plan]

    def _is_next_bucket_full(self) -> bool:
        sent = len(self._shipments)
        return sent < len(self._plan) and not self._awaited[sent]

    def _send_next(self, parameters: Mapping[str, Tensor], reduction: Reduction) -> None:
        bucket = self._plan[len(self._shipments)]
        # Autograd runs each node on the stream of its forward pass, and joins the streams only when backward() ends.
        for device, stream in list(self._streams):
            if device == bucket.device and stream != (packing := interface_of(device).current_stream(device)):
                packing.wait_event(record(device, stream))
        self._shipments.append(Shipment(bucket, parameters, reduction))


def _is_dense(parameter: Tensor) -> bool:
    return parameter.grad is not None and parameter.grad.layout is torch.strided
