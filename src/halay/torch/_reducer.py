"""Decides when an optimizer's gradients are reduced.

That is when backward() ends, so that clipping and GradScaler see the same gradients on every rank. On one host,
starting sooner would only take a core from backward(). Whatever is still unreduced at step() is reduced then.
"""

import operator
import warnings
import weakref
from collections.abc import Mapping

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from halay._errors import HorovodInternalError
from halay._plan.posts import Stance
from halay._request import ReduceOp
from halay._runtime import current
from halay.torch._backward import listen
from halay.torch._carry import Carry
from halay.torch._compat import current_backward, runs_eagerly
from halay.torch._gradients import Reduction, reduce_gradients
from halay.torch._placeholders import drop_placeholders

# Each parameter is reduced once, by the newest reducer that was given it. Its hook keeps that reducer alive,
# so what happens in backward() never depends on when a rank collects an old optimizer.
_owners: "weakref.WeakValueDictionary[int, Reducer]" = weakref.WeakValueDictionary()

_FIRST = "the first gradients of a step"
_FURTHER = "more gradients for its last step (call backward() equally often, or set backward_passes_per_step)"


def owner_of(parameter: Tensor) -> "Reducer | None":
    return _owners.get(id(parameter))


class Reducer:
    def __init__(self, reduction: Reduction, passes_per_step: int, number: int) -> None:
        self.reduction = reduction
        self.passes_per_step = passes_per_step
        self.number = number
        self.has_lost_parameters = False
        self._parameters: list[Tensor] = []
        self._names: tuple[str, ...] = ()
        self._hooks: dict[int, RemovableHandle] = {}
        self._last_backward = -1
        self._passes = 0
        # The gradients as the last reduction left them, until something makes it out of date.
        self._reduced: list[Tensor | None] | None = None
        self._has_reduced_this_step = False
        self._error: HorovodInternalError | None = None
        self._carry = Carry()

    def adopt(self, parameters: Mapping[str, Tensor]) -> None:
        """Take over these parameters, and let go of all others."""
        wanted = {id(parameter) for parameter in parameters.values()}
        self._release(set(self._hooks) - wanted)
        for previous in {owner_of(parameter) for parameter in parameters.values()}:
            if previous is not None and previous is not self:
                previous._release(wanted)
                previous.has_lost_parameters = True
        for parameter in parameters.values():
            if id(parameter) not in self._hooks:
                self._hooks[id(parameter)] = self._hook(parameter)
                _owners[id(parameter)] = self
        # By name, as ranks may list them in different orders.
        self._names = tuple(sorted(parameters))
        self._parameters = [parameters[name] for name in self._names]
        self._reduced = None

    def backward_ended(self) -> None:
        self._passes += 1
        # A minimum or a product cannot be taken in instalments, so those wait for the step.
        is_due = self._passes >= self.passes_per_step and self.reduction.op in (ReduceOp.Average, ReduceOp.Sum)
        if is_due and self._error is None and current.session is not None and not current.is_forked:
            try:
                self._reduce(Stance.YIELDS)
            except HorovodInternalError as error:
                self._error = error  # Scripts expect it from step() or synchronize().

    def ensure_reduced(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
        if self._reduced is None or self._were_gradients_replaced(self._reduced):
            self._reduce(Stance.WAITS)

    def stepped(self) -> None:
        self._reduced = None
        self._has_reduced_this_step = False

    def cleared(self) -> None:
        self.stepped()
        self._passes = 0
        self._carry.forget()

    def _hook(self, parameter: Tensor) -> RemovableHandle:
        # A frozen parameter may be thawed later, and takes a hook only while it requires a gradient.
        was_trainable = parameter.requires_grad
        hook = parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
        parameter.requires_grad_(was_trainable)
        return hook  # type: ignore[no-any-return]

    def _release(self, ids: set[int]) -> None:
        for key in ids & self._hooks.keys():
            self._hooks.pop(key).remove()
            del _owners[key]
        kept = [index for index, parameter in enumerate(self._parameters) if id(parameter) not in ids]
        self._names = tuple(self._names[index] for index in kept)
        self._parameters = [self._parameters[index] for index in kept]
        self._reduced = None
        self._carry = Carry()

    @runs_eagerly
    def _on_gradient(self, parameter: Tensor) -> None:
        if self._last_backward != current_backward():
            self._last_backward = current_backward()
            self._reduced = None
            listen(self)

    def _were_gradients_replaced(self, reduced: list[Tensor | None]) -> bool:
        grads = [parameter.grad for parameter in self._parameters]
        if all(map(operator.is_, grads, reduced)):
            return False
        if self.reduction.op == ReduceOp.Average or all(grad is None for grad in grads):
            return True  # Averaging again is right whether the new ones are local or not.
        if any(grad is not None and grad is not old for grad, old in zip(grads, reduced, strict=True)):
            raise RuntimeError(
                "A .grad was replaced after backward() had summed it over the ranks, and Halay cannot tell whether "
                "to sum it again. To edit summed gradients, call optimizer.synchronize() first and step inside "
                "optimizer.skip_synchronize(). To supply local ones, call optimizer.zero_grad() first."
            )
        return False

    def _reduce(self, stance: Stance) -> None:
        drop_placeholders(self._parameters)
        process_set = self.reduction.process_set
        if not self._parameters or not process_set.included() or current.require_session().placement.size == 1:
            self._passes = 0
            return
        label = f"gradients of optimizer {self.number}"
        note = _FURTHER if self._has_reduced_this_step else _FIRST
        contributors = reduce_gradients(self._parameters, self._names, self.reduction, label, note, stance)
        if contributors is None:
            warnings.warn(
                "The other ranks wait in another collective, so this backward() leaves its gradients unreduced "
                "until step(). Call optimizer.synchronize() on every rank before clipping or unscaling them.",
                stacklevel=1,
            )
            return
        self._passes = 0
        self._reduced = [parameter.grad for parameter in self._parameters]
        self._has_reduced_this_step = True
        if self.reduction.op in (ReduceOp.Average, ReduceOp.Sum):
            divisor = len(process_set.ranks) if self.reduction.op == ReduceOp.Average else 1
            self._carry.expect(divisor / contributors, self._parameters)
