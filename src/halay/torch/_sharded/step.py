"""The sharded step: meet, reduce-scatter the gradients, update this member's pieces, allgather the weights."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from halay._api.calls import Preparing
from halay._api.compression import NoneCompressor
from halay._api.signatures import describe_tensors
from halay._engine.engine import Engine
from halay._errors import MismatchError
from halay._request import Kind, Payloads, Request, Signature
from halay._runtime.process_sets import engine_of
from halay.torch._compression import BF16Compressor, FP16Compressor
from halay.torch._placeholders import drop_placeholders
from halay.torch._plain import find_plain
from halay.torch._sharded.checks import check_parameters
from halay.torch._sharded.lane import Lane
from halay.torch._sharded.layout import Form
from halay.torch._sharded.reducer import CALL, Flag, LazyReducer
from halay.torch._sharded.share import Share, State, move_to_devices
from halay.torch._sharded.shelf import Shelf
from halay.torch._tensors import adapter

# Any other compressor may need a whole tensor to restore it.
_ELEMENT_WISE_COMPRESSORS = (NoneCompressor, FP16Compressor, BF16Compressor)


class Sharding:
    """The optimizer's state is whole until its first step, and again whenever it is replaced, until the next."""

    def __init__(self, reducer: LazyReducer) -> None:
        self._reducer = reducer
        self._can_scatter = any(reducer.reduction.compression is known for known in _ELEMENT_WISE_COMPRESSORS)
        self._share: Share | None = None
        self._shelf: Shelf | None = None
        self._is_updating = False
        # The parameters that have a shape, by name, and where they lay at the last step.
        self._given: Mapping[str, Tensor] = {}
        self._named: dict[str, Tensor] = {}
        self._places: object = None
        # The lanes are for the parameters that had a gradient on some member, as the marks say.
        self._marks: bytes | None = None
        self._lanes: list[Lane] = []
        self._pieces: dict[int, Tensor] = {}

    def __del__(self) -> None:
        """The shelf lives on, and must not keep the model with it."""
        if self._shelf is not None and self._share is not None:
            self._shelf.pack = self._share.packer()

    def adopt(self, parameters: Mapping[str, Tensor]) -> None:
        self._given, self._named, self._places = parameters, {}, None

    def holds_share(self, optimizer: Optimizer) -> bool:
        state: object = optimizer.state
        return state is self._share

    def whole_state(self, optimizer: Optimizer) -> State:
        """Needs no call on the other members."""
        if not self.holds_share(optimizer):
            return optimizer.state
        if self._is_updating:
            raise RuntimeError("A sharded optimizer's state cannot be read during step(), as from a signal handler.")
        assert self._share is not None and self._shelf is not None
        with torch.no_grad(), torch.inference_mode(False):
            whole = self._share.assemble(self._shelf.fetch_others())
        return {p: whole[p] for group in optimizer.param_groups for p in group["params"] if p in whole}

    def unshard(self, optimizer: Optimizer) -> None:
        if self.holds_share(optimizer):
            optimizer.state = move_to_devices(self.whole_state(optimizer), optimizer)  # type: ignore[assignment]
        # The shelf stays open until the next step, for members that have yet to fetch the old state.
        if self._shelf is not None:
            self._shelf.is_wanted = False

    def step(self, optimizer: Optimizer, is_unreduced: bool, update: Callable[[], object]) -> None:
        reducer = self._reducer
        if not reducer.is_among_peers():
            self.unshard(optimizer)
            self._step_whole(is_unreduced, update)
            return
        engine = engine_of(reducer.reduction.process_set)
        payloads, flags = self._meet(optimizer, engine, is_unreduced)
        is_unreduced = bool(flags & Flag.UNREDUCED)
        # A joined member cannot update its share, so until join() returns the others keep the whole state.
        if None in payloads or flags & Flag.MISFIT:
            if flags & Flag.HOLDS_SHARE:
                self.unshard(optimizer)
                reducer.meet(b"")
            self._drop_share()
            self._step_whole(is_unreduced, update)
            return
        if flags & Flag.CHANGED:
            self._agree_on_parameters(engine)
        if not all(map(_holds_share, payloads)):
            self._begin(optimizer, engine, payloads)
        with self._updating():
            self._plan(payloads)
            self._fill_gradients(engine, is_unreduced)
            with _only_pieces(optimizer, self._pieces):
                update()
            with torch.no_grad():
                for lane in self._lanes:
                    lane.gather_weights(engine, f"weights of optimizer {reducer.number}")

    def _step_whole(self, is_unreduced: bool, update: Callable[[], object]) -> None:
        if is_unreduced:
            self._reducer.reduce_whole()
        update()

    def _meet(self, optimizer: Optimizer, engine: Engine, is_unreduced: bool) -> tuple[Payloads, int]:
        """Returns when every member is in step(), or has joined. With the payloads come all their flags."""
        reducer = self._reducer
        with Preparing(Kind.BARRIER, reducer.label, reducer.reduction.process_set, CALL):
            own = self._survey(optimizer, engine)
        while True:
            reducer.unveil()
            drop_placeholders(self._named.values())
            marks = bytes([parameter.grad is not None for parameter in self._named.values()])
            payloads = reducer.meet(bytes([own | Flag.UNREDUCED * is_unreduced]) + marks) or ()
            flags = functools.reduce(operator.or_, {payload[0] for payload in payloads if payload})
            if not flags & Flag.LOOKS:
                return payloads, flags
            reducer.reduce_whole()
            is_unreduced = False

    def _survey(self, optimizer: Optimizer, engine: Engine) -> int:
        if len(self._named) < len(self._given):
            self._named = {name: self._given[name] for name in sorted(self._given) if not is_lazy(self._given[name])}
        flags, share = 0, self._share if self.holds_share(optimizer) else None
        if _places(self._named.values()) != self._places:
            check_parameters(self._named)
            flags |= Flag.CHANGED
            if share is not None and not share.follow_parameters():
                flags |= Flag.MISFIT
        if share is not None:
            flags |= Flag.HOLDS_SHARE
            if (share.me, share.members) != (engine.me, len(engine.members)):
                flags |= Flag.MISFIT
        return flags

    def _agree_on_parameters(self, engine: Engine) -> None:
        parameters, reduction = list(self._named.values()), self._reducer.reduction
        forms = list(map(Form.of, parameters))
        orders = {name: form.order for name, form in zip(self._named, forms, strict=True) if form.order}
        signature = Signature(
            Kind.AGREEMENT,
            describe_tensors(adapter, tuple((form.dtype, form.shape) for form in forms)),
            names=tuple(self._named),
            note=f"dimensions in memory in the order {orders}" if orders else "contiguous parameters",
            devices=adapter.devices(parameters),
            prescale=reduction.scales[0],
        )
        engine.run(Request(signature, f"{CALL} of optimizer {self._reducer.number}"))
        self._places, self._marks = _places(parameters), None

    def _begin(self, optimizer: Optimizer, engine: Engine, payloads: Payloads) -> None:
        if any(map(_holds_share, payloads)):
            others = engine.members.describe([m for m, payload in enumerate(payloads) if not _holds_share(payload)])
            raise MismatchError(
                f"{CALL} of optimizer {self._reducer.number}: only {others} had the state replaced, by "
                "load_state_dict() or during join(). Load it on every rank, or call broadcast_optimizer_state."
            )
        self._drop_share()
        share, process_set = Share(optimizer.state, engine.me, len(engine.members)), self._reducer.reduction.process_set
        self._shelf = Shelf(share.pack, self, process_set, f"shares of optimizer {self._reducer.number}")
        optimizer.state = self._share = share  # type: ignore[assignment]

    def _drop_share(self) -> None:
        if self._shelf is not None:
            self._shelf.close()
        self._share = self._shelf = self._marks = None
        self._lanes, self._pieces = [], {}

    def _plan(self, payloads: Payloads) -> None:
        distinct = {payload[1:] for payload in payloads if payload}
        marks = distinct.pop() if len(distinct) == 1 else bytes(map(any, zip(*distinct, strict=True)))
        if marks == self._marks:
            return
        assert self._share is not None
        for lane in self._lanes:
            lane.release()
        alike: dict[object, list[Tensor]] = {}
        for parameter, mark in zip(self._named.values(), marks, strict=True):
            if mark and parameter.numel():
                alike.setdefault((parameter.dtype, parameter.device), []).append(parameter)
        with torch.inference_mode(False), torch.no_grad():
            self._lanes = [Lane(parameters, self._share) for parameters in alike.values()]
        self._pieces = {key: piece for lane in self._lanes for key, piece in lane.pieces.items()}
        self._marks = marks

    @torch.no_grad()
    def _fill_gradients(self, engine: Engine, is_unreduced: bool) -> None:
        reducer = self._reducer
        if is_unreduced and self._can_scatter:
            reducer.prepare_to_send()
            for lane in self._lanes:
                lane.scatter_gradients(engine, reducer.reduction, reducer.label)
            reducer.scattered()
            return
        if is_unreduced:
            reducer.reduce_whole()
        for lane in self._lanes:
            lane.take_gradients()

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        self._is_updating = True
        try:
            yield
        finally:
            self._is_updating = False


def _places(parameters: Iterable[Tensor]) -> object:
    """The address is not enough, as `.data` may have become another view of the same memory."""
    listed = tuple(parameters)
    return find_plain(listed) or [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in listed]


def _holds_share(payload: bytes | None) -> bool:
    return bool(payload and payload[0] & Flag.HOLDS_SHARE)


@contextlib.contextmanager
def _only_pieces(optimizer: Optimizer, pieces: Mapping[int, Tensor]) -> Iterator[None]:
    groups: list[dict[str, Any]] = optimizer.param_groups
    optimizer.param_groups = [
        group | {"params": [pieces[key] for key in map(id, group["params"]) if key in pieces]} for group in groups
    ]
    try:
        yield
    finally:
        optimizer.param_groups = groups
