"""Puts off the reduction until step(), unless the script looks at a gradient first.

When backward() ends, its gradients are **veiled**: they get a class that notices any use. The first use reduces them
all, whole, so that clipping and GradScaler see what they would without sharding. Every reduction and every step begins
with a **meeting**, so a rank that looks is answered by ranks that have gone on to step().
"""

import enum
import functools
import struct
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from torch import Tensor

from halay._api.gradient_options import Reduction
from halay._errors import MismatchError
from halay._request import Kind, Payloads, ReduceOp, Request, Signature
from halay._runtime import current
from halay._runtime.process_sets import engine_of
from halay.torch._compat import as_plain_tensors, current_backward, runs_eagerly
from halay.torch._reducer import Reducer, Unfinished

CALL = "sharded step"


class Flag(enum.IntEnum):
    """The bits of the first byte that a member brings to a meeting."""

    # It is not in step(), but wants whole gradients.
    LOOKS = 1
    UNREDUCED = 2
    HOLDS_SHARE = 4
    # Its parameters are other ones than at its last step, or lie elsewhere.
    CHANGED = 8
    # Its share no longer fits its parameters, or its place in the job.
    MISFIT = 16


_LOOK = bytes([Flag.LOOKS])
_TAIL = struct.Struct("<Q?")


@functools.cache
def _meeting(op: int) -> Signature:
    return Signature(Kind.BARRIER, op=ReduceOp(op), call=CALL)  # A barrier, as joined ranks can stand in for those.


class _Veiled(Tensor):
    reducer: ClassVar["weakref.ref[LazyReducer]"]

    @classmethod
    @runs_eagerly
    def __torch_function__(
        cls, func: Callable[..., Any], types: Iterable[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if current_backward() == -1:  # Hooks that run during backward() see local gradients, as ever.
            reducers = [reducer for kind in types if issubclass(kind, _Veiled) and (reducer := kind.reducer())]
            if reducers := [reducer for reducer in reducers if reducer.is_veiled]:
                for reducer in sorted(reducers, key=lambda reducer: reducer.number):
                    reducer.look()
                return func(*args, **kwargs or {})
        with as_plain_tensors():
            return func(*args, **kwargs or {})


class LazyReducer(Reducer):
    def __init__(self, reduction: Reduction, passes_per_step: int, number: int) -> None:
        super().__init__(reduction, passes_per_step, number)
        self._veil: Any = type("Tensor", (_Veiled,), {"reducer": weakref.ref(self)})
        self._veiled: list[Tensor] = []
        self.is_veiled = False
        # The calls of backward() in this step that would have reduced, without sharding.
        self._veilings = 0

    @property
    def has_local_passes(self) -> bool:
        return super().has_local_passes and not self.is_veiled

    def is_among_peers(self) -> bool:
        return self.reduction.is_needed() and not current.require_session().is_aside

    def meet(self, payload: bytes, yields: bool = False) -> Payloads | None:
        engine = engine_of(self.reduction.process_set)
        # Once gradients are whole, a rank that is a backward() behind would be given, and give, the wrong ones.
        must_be_level = self._has_reduced_this_step or payload == _LOOK
        tail = _TAIL.pack(self._veilings, must_be_level)
        payloads = engine.run(Request(_meeting(self.reduction.op), self.label, payload=payload + tail), yields)
        if payloads is None:
            return None
        tails = [_TAIL.unpack(tail) for tail in {theirs[-_TAIL.size :] for theirs in payloads if theirs}]
        if len(counts := {count for count, _ in tails if count}) > 1 and any(is_needed for _, is_needed in tails):
            self.realign()
            raise MismatchError(
                f'{CALL} "{self.label}": a gradient was used after {min(counts)} backward() call(s) on one rank, and '
                f"another has made {max(counts)}. Call backward() equally often on every rank, and call "
                "optimizer.synchronize() on all of them before one uses a gradient."
            )
        return [theirs and theirs[: -_TAIL.size] for theirs in payloads]

    def look(self) -> None:
        self._follow_session()
        if self.is_veiled and current.session is not None and not current.is_forked:
            self._reduce(yields=True)
        self.unveil()

    def reduce_whole(self) -> None:
        """After a meeting that has decided so."""
        self.prepare_to_send()
        super()._reduce(yields=False)

    def prepare_to_send(self) -> None:
        self.unveil()
        if self._reduced is not None and not self._were_gradients_replaced(self._reduced):
            self._carry.apply()  # Only another rank needs this reduction.

    def scattered(self) -> None:
        self._passes = 0

    def unfinished(self) -> Unfinished | None:
        if self.is_veiled:
            self.look()
        return super().unfinished()

    def stepped(self, optimizer_number: int) -> None:
        self.unveil()
        self._veilings = 0
        super().stepped(optimizer_number)

    def realign(self) -> None:
        self._veilings = 0
        super().realign()

    def clearing(self) -> None:
        self.unveil()

    def _forget_step(self) -> None:
        self.unveil()
        self._veilings = 0
        super()._forget_step()

    def _release(self, ids: set[int]) -> None:
        if ids and self.is_veiled and any(id(parameter) in ids for parameter in self._owned.parameters):
            self.unveil()  # Their next owner reduces them at its step.
        super()._release(ids)

    def _find_overlap(self) -> None:
        return None

    def _reduce_after_backward(self) -> None:
        self.unveil()
        if not self.is_among_peers():
            super()._reduce_after_backward()
            return
        self._veiled = [grad for parameter in self._owned.notice_shapes() if type(grad := parameter.grad) is Tensor]
        self.is_veiled, veil = True, self._veil
        self._veilings += 1
        for grad in self._veiled:
            grad.__class__ = veil

    def unveil(self) -> None:
        for grad in self._veiled:
            grad.__class__ = Tensor
        self._veiled, self.is_veiled = [], False

    def _reduce(self, yields: bool) -> None:
        if self.is_among_peers() and self.meet(_LOOK, yields) is None:
            raise RuntimeError(
                "This rank used a gradient before step() while the others wait in another collective. With shard=True "
                "a whole gradient needs them all. Call optimizer.synchronize() on every rank first."
            )
        self.reduce_whole()
