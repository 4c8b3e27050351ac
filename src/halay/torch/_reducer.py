"""Decides when an optimizer's gradients are reduced.

That is when backward() ends, so that clipping and GradScaler see the same gradients on every rank. `_overlap` may
send some ahead. Whatever is still unreduced at step() is reduced then.
"""

import functools
import operator
import warnings
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from halay._api import basics
from halay._api.gradient_options import Reduction
from halay._errors import HorovodInternalError
from halay._request import ReduceOp
from halay._runtime import current
from halay._runtime.session import Session
from halay.torch._backward import listen
from halay.torch._carry import Carry
from halay.torch._compat import current_backward, runs_eagerly
from halay.torch._gradients import reduce_gradients
from halay.torch._overlap import Overlap, overlap_for
from halay.torch._ownership import Owned, all_owners, owner_of
from halay.torch._placeholders import drop_placeholders

_FIRST = "the first gradients of a step"
_FURTHER = (
    "more gradients with no step() since its last ones (call backward() and step() equally often on every rank, "
    "or set backward_passes_per_step)"
)


@functools.wraps(basics.join, ("__doc__",))
def join(device: int = -1) -> int:
    last = basics.join(device)
    # The ranks stopped at different points of their loops, and go on from the same one.
    for reducer in all_owners():
        reducer.realign()
    return last


class Unfinished(NamedTuple):
    """A step that has had a backward(). With Sum, its gradients stand for those of `holders` ranks."""

    gradients: Mapping[str, Tensor]
    passes: int
    holders: int


class Reducer:
    def __init__(self, reduction: Reduction, passes_per_step: int, number: int) -> None:
        self.reduction = reduction
        self.passes_per_step = passes_per_step
        self.number = number
        self.has_lost_parameters = False
        self._owned = Owned()
        self._last_backward = -1
        self._passes = 0
        # The gradients as the last reduction left them, until something makes it out of date.
        self._reduced: list[Tensor | None] | None = None
        self._has_reduced_this_step = False
        # The number of the optimizer that has stepped with those gradients, which may be another one's.
        self._stepped_by: int | None = None
        self._error: HorovodInternalError | None = None
        self._carry = Carry()
        # Set for a backward() whose gradients may leave early.
        self._overlap: Overlap | None = None
        self._is_in_step = False
        # The session in which the above came about, and its size.
        self._session: weakref.ref[Session] | None = None
        self._size = 1

    @property
    def label(self) -> str:
        return f"gradients of optimizer {self.number}"

    @property
    def has_local_passes(self) -> bool:
        return self._is_in_step and self._passes > 0 and self._is_linear()

    def adopt(self, parameters: Mapping[str, Tensor]) -> None:
        """Take over these parameters, and let go of all others."""
        wanted = {id(parameter) for parameter in parameters.values()}
        self._release(self._owned.name_by_id.keys() - wanted)
        for previous in {owner_of(parameter) for parameter in parameters.values()}:
            if previous is not None and previous is not self:
                previous._release(wanted)
                previous.has_lost_parameters = True
        self._owned.take(parameters, self, functools.partial(Reducer._on_gradient, weakref.ref(self)))

    def backward_ended(self) -> None:
        is_due = self._is_this_pass_due()
        self._passes += 1
        self._is_in_step = True
        if is_due and current.session is not None and not current.is_forked:
            try:
                self._reduce_after_backward()
            except HorovodInternalError as error:
                self._error = error  # Scripts expect it from step() or synchronize().

    def raise_delayed_error(self) -> None:
        self._follow_session()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def ensure_reduced(self, optimizer_number: int) -> None:
        if self.needs_reduction(optimizer_number):
            self._reduce(yields=False)

    def needs_reduction(self, optimizer_number: int) -> bool:
        self.raise_delayed_error()
        if self._stepped_by not in (None, optimizer_number):
            self._carry.apply()  # Two optimizers step with the same gradients, which must not be summed twice.
        return self._reduced is None or self._were_gradients_replaced(self._reduced)

    def stepped(self, optimizer_number: int) -> None:
        self._reduced = None
        self._stepped_by = optimizer_number
        self._has_reduced_this_step = self._is_in_step = False

    def clearing(self) -> None:
        """The gradients are about to be zeroed or dropped."""

    def cleared(self) -> None:
        # The step is not over: if only this rank drops it, the next reduction must not pair with the others'.
        self._reduced = None
        self._passes = 0
        self._is_in_step = False
        self._carry.forget()

    def realign(self) -> None:
        self._passes = 0
        self._has_reduced_this_step = False

    def even_out(self) -> None:
        """Give every rank an equal share of the passes so far, so that none is lost with its rank."""
        passes, has_reduced = self._passes, self._has_reduced_this_step
        self._reduce(yields=False)
        self._carry.apply()
        self._reduced = None
        self._passes, self._has_reduced_this_step, self._is_in_step = passes, has_reduced, True

    def unfinished(self) -> Unfinished | None:
        if not self._is_in_step:
            return None
        gradients = {name: each.grad for name, each in self._owned.by_name.items() if each.grad is not None}
        return Unfinished(gradients, self._passes, self._size if self._reduced is None else 1)

    def restart(self, step: Unfinished | None) -> None:
        """Drop the present step and its gradients. Go on with `step` instead, in a job that may have another size."""
        self._follow_session()
        self._forget_step()
        for name, parameter in self._owned.by_name.items():
            parameter.grad = None
            if step is not None and (gradient := step.gradients.get(name)) is not None:
                if not gradient.is_sparse:  # A fused step wants it laid out as the parameter is.
                    gradient = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)
                factor = step.holders / self._size if self.reduction.op == ReduceOp.Sum else 1
                parameter.grad = gradient.to(parameter.device).mul_(factor)
        if step is not None:
            self._passes, self._is_in_step = step.passes, True

    def _follow_session(self) -> None:
        """After shutdown() and init() there may be new ranks, which know nothing of the step that was under way."""
        session = current.session
        if session is not None and (self._session is None or self._session() is not session):
            if self._session is not None:
                self._forget_step()
            self._session, self._size = weakref.ref(session), session.placement.size

    def _forget_step(self) -> None:
        self.cleared()
        self._has_reduced_this_step = False
        self._stepped_by = self._error = self._overlap = None

    def _is_linear(self) -> bool:
        """A minimum or a product cannot be taken in instalments, so those wait for the step, as Adasum does."""
        return self.reduction.op in (ReduceOp.Average, ReduceOp.Sum)

    def _is_this_pass_due(self) -> bool:
        return self._passes + 1 >= self.passes_per_step and self._is_linear() and self._error is None

    def _find_overlap(self) -> Overlap | None:
        return overlap_for(self.reduction, self.label)

    def _reduce_after_backward(self) -> None:
        self._reduce(yields=True)

    def _release(self, ids: set[int]) -> None:
        if self._reduced is not None:
            self._carry.apply()  # They will be reduced again before the step.
        self._reduced = None
        self._carry.release(ids)
        self._owned.drop(ids)

    @staticmethod
    @runs_eagerly
    def _on_gradient(reference: "weakref.ref[Reducer]", parameter: Tensor) -> None:
        self = reference()
        if self is None:
            return
        if self._last_backward != current_backward():
            self._last_backward = current_backward()
            self._follow_session()
            self._reduced = None
            listen(self)
            overlap = self._find_overlap() if self._is_this_pass_due() else None
            self._overlap = overlap if overlap is not None and overlap.is_active else None
        if self._overlap is not None:
            owned = self._owned
            self._overlap.note_gradient(owned.name_by_id[id(parameter)], owned.by_name, self.reduction)

    def _were_gradients_replaced(self, reduced: list[Tensor | None]) -> bool:
        grads = [parameter.grad for parameter in self._owned.parameters]
        if all(map(operator.is_, grads, reduced)):
            return False
        is_plain_average = self.reduction.op == ReduceOp.Average and self._carry.factor == 1
        if is_plain_average or all(grad is None for grad in grads):
            return True  # Averaging again is right whether the new ones are local or not.
        if any(grad is not None and grad is not old for grad, old in zip(grads, reduced, strict=True)):
            raise RuntimeError(
                "A .grad was replaced after backward() had reduced it over the ranks, and Halay cannot tell whether "
                "to reduce it again. To edit reduced gradients, call optimizer.synchronize() first and step inside "
                "optimizer.skip_synchronize(). To supply local ones, call optimizer.zero_grad() first."
            )
        return False

    def _reduce(self, yields: bool) -> None:
        parameters = self._owned.notice_shapes()
        drop_placeholders(parameters)
        process_set = self.reduction.process_set
        if not parameters or not self.reduction.is_needed():
            self._passes = 0
            return
        overlap = self._find_overlap()
        note = _FURTHER if self._has_reduced_this_step else _FIRST
        try:
            contributors = reduce_gradients(
                parameters, self._owned.names, self.reduction, self.label, note, yields, overlap
            )
        except Exception:
            self.realign()  # It failed on every rank.
            raise
        if contributors is None:
            warnings.warn(
                "The other ranks wait in another collective, so this backward() leaves its gradients unreduced "
                "until step(). Call optimizer.synchronize() on every rank before clipping or unscaling them.",
                stacklevel=1,
            )
            return
        self._passes = 0
        self._reduced = [parameter.grad for parameter in parameters]
        self._stepped_by = None
        self._has_reduced_this_step = True
        if self._is_linear():
            divisor = len(process_set.ranks) if self.reduction.op == ReduceOp.Average else 1
            self._carry.expect(divisor / contributors, parameters)
