"""Lets backward() add to gradients that are already reduced, without the next reduction recounting them.

An average of equal values is that value, so usually there is nothing to do. A sum, or an average with joined
ranks, needs the old gradients scaled before anything is added to them.
"""

import weakref

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from halay.torch._compat import current_node, hookable, runs_eagerly


class Carry:
    def __init__(self) -> None:
        self.factor = 1.0
        self._grads: list[weakref.ref[Tensor]] = []
        self._hooks: dict[int, RemovableHandle] = {}

    def expect(self, factor: float, parameters: list[Tensor]) -> None:
        """Scale the parameters' present gradients by `factor` if another backward() reaches any of them."""
        self.factor = factor
        self.forget()
        if factor == 1:
            return
        for parameter in parameters:
            if parameter.grad is not None:
                self._grads.append(weakref.ref(parameter.grad))
            if id(parameter) not in self._hooks:
                with hookable(parameter):
                    self._hooks[id(parameter)] = parameter.register_hook(self._on_gradient)

    def apply(self) -> None:
        """Turn the reduced gradients into this rank's share of them."""
        with torch.no_grad():
            for grad in (held() for held in self._grads):
                if grad is not None:
                    grad.mul_(self.factor)
        self.forget()

    def forget(self) -> None:
        self._grads = []

    def release(self, ids: set[int]) -> None:
        for key in ids & self._hooks.keys():
            self._hooks.pop(key).remove()

    @runs_eagerly
    def _on_gradient(self, incoming: Tensor) -> None:
        if not self._grads:
            return

        # autograd.grad() gets this far too, but only backward() goes on to run the node that accumulates.
        @runs_eagerly
        def before_accumulation(incoming: object) -> None:
            hook.remove()
            self.apply()

        hook = current_node().register_prehook(before_accumulation)
