"""Lets backward() add to gradients that are already reduced, without the next reduction recounting them.

An average of equal values is that value, so usually there is nothing to do. A sum, or an average with joined
ranks, needs the old gradients scaled before anything is added to them.
"""

import functools
import weakref

import torch
from torch import Tensor

from halay.torch._compat import runs_eagerly


class Carry:
    def __init__(self) -> None:
        self.factor = 1.0
        self.grads: list[weakref.ref[Tensor]] = []
        # An accumulation node lives only while something holds it, and a move or a cast makes a new one.
        self._nodes: dict[tuple[int, torch.dtype, torch.device], torch.autograd.graph.Node] = {}

    def expect(self, factor: float, parameters: list[Tensor]) -> None:
        """Scale the parameters' present gradients by `factor` if another backward() reaches any of them."""
        self.factor = factor
        self.forget()
        if factor == 1:
            return
        for parameter in parameters:
            if parameter.grad is not None:
                self.grads.append(weakref.ref(parameter.grad))
            key = (id(parameter), parameter.dtype, parameter.device)
            if parameter.requires_grad and key not in self._nodes:
                node = self._nodes[key] = torch.autograd.graph.get_gradient_edge(parameter).node
                # Weakly, as the collector cannot see a cycle that passes through a node.
                node.register_prehook(functools.partial(_before_accumulation, weakref.ref(self)))

    def forget(self) -> None:
        self.grads = []


@runs_eagerly
def _before_accumulation(reference: "weakref.ref[Carry]", incoming: object) -> None:
    carry = reference()
    if carry is None or not carry.grads:
        return
    with torch.no_grad():
        for grad in (held() for held in carry.grads):
            if grad is not None:
                grad.mul_(carry.factor)
    carry.forget()
