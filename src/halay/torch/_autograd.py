"""The gradients of the collectives.

Their scale is Horovod's. Against the gradient of the sum of all ranks' losses, allgather and broadcast divide it by
the number of ranks, reducescatter multiplies it by that, and the others give it exactly. Adasum has no
true gradient: as in Horovod, its backward pass is the Adasum of the ranks' gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from halay._api import calls
from halay._api.blocking import Blocking
from halay._request import Memory, OnDevice, ReduceOp
from halay._runtime.process_sets import ProcessSet, engine_of
from halay.torch._tensors import adapter

# From the indices of the floating-point tensors, their outputs' gradients and the saved inputs.
_Backward: TypeAlias = Callable[[list[int], list[Tensor], Sequence[Tensor]], Sequence[Tensor]]

_LINEAR = (ReduceOp.Sum, ReduceOp.Average)
_STACKED: dict[int, Callable[[Tensor, int], Tensor]] = {
    ReduceOp.Min: torch.amin,
    ReduceOp.Max: torch.amax,
    ReduceOp.Product: torch.prod,
}


class _Collective(torch.autograd.Function):
    """Attaches a gradient to outputs that are already computed."""

    @staticmethod
    def forward(
        ctx: Any, outputs: list[Tensor], backward: _Backward, saves: bool, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.find_gradients = backward
        ctx.chosen = [index for index, x in enumerate(inputs) if x.is_floating_point() or x.is_complex()]
        ctx.saves = saves
        if saves:
            ctx.save_for_backward(*(inputs[index] for index in ctx.chosen))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # Touching saved_tensors would forbid a backward() from each output of a group in turn.
        inputs = ctx.saved_tensors if ctx.saves else ()
        found = ctx.find_gradients(ctx.chosen, [grads[index] for index in ctx.chosen], inputs)
        by_index = dict(zip(ctx.chosen, found, strict=True))
        return None, None, None, *map(by_index.get, range(len(grads)))


def _record(inputs: Sequence[Tensor], outputs: list[Tensor], backward: _Backward, saves: bool = False) -> list[Tensor]:
    # Function.apply costs more than a small collective, so it is skipped when no gradient is wanted.
    for tensor in inputs:
        if tensor.requires_grad and torch.is_grad_enabled():
            return list(_Collective.apply(outputs, backward, saves, *inputs))
    return outputs


class Differentiable(Blocking[Tensor]):
    def allreduce(
        self,
        tensors: Sequence[Tensor],
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
    ) -> list[Tensor]:
        def backward(_: list[int], grads: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
            if op not in _STACKED:
                return self.allreduce(grads, None, op, prescale, postscale, process_set)
            totals = self.allreduce(grads, None, ReduceOp.Sum, 1.0, postscale, process_set)
            return self._through_nonlinear(op, prescale, inputs, totals, process_set)

        outputs = super().allreduce(tensors, name, op, prescale, postscale, process_set)
        return _record(tensors, outputs, backward, op in _STACKED)

    def reducescatter(
        self,
        tensors: Sequence[Tensor],
        name: str | None,
        op: int,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
    ) -> list[Tensor]:
        def backward(_: list[int], grads: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
            factor = postscale * (1 if op == ReduceOp.Average else len(process_set.ranks))
            if op in _LINEAR:
                return self.allgather([grad * (factor * prescale) for grad in grads], None, process_set)
            totals = self.allgather([grad * factor for grad in grads], None, process_set)
            return self._through_nonlinear(op, prescale, inputs, totals, process_set)

        outputs = super().reducescatter(tensors, name, op, prescale, postscale, process_set)
        return _record(tensors, outputs, backward, op not in _LINEAR)

    def allgather(self, tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet) -> list[Tensor]:
        def backward(chosen: list[int], grads: list[Tensor], _: Sequence[Tensor]) -> list[Tensor]:
            means = self.allreduce(grads, None, ReduceOp.Average, 1.0, 1.0, process_set)
            me = engine_of(process_set).me
            return [mean.narrow(0, sum(rows[i][:me]), rows[i][me]) for i, mean in zip(chosen, means, strict=True)]

        outputs, rows = calls.allgather(adapter, tensors, name, process_set).run()
        return _record(tensors, outputs, backward)

    def broadcast(self, tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet) -> Tensor:
        def backward(_: list[int], grads: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
            (mean,) = self.allreduce(grads, None, ReduceOp.Average, 1.0, 1.0, process_set)
            is_root = process_set.ranks[engine_of(process_set).me] == root_rank
            # Not zeros_like: a second derivative must reach the allreduce on every rank.
            return [mean if is_root else torch.where(mean.new_zeros((), dtype=torch.bool), mean, 0)]

        return _record([tensor], [super().broadcast(tensor, root_rank, name, process_set)], backward)[0]

    def alltoall(
        self, tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet
    ) -> tuple[Tensor, list[int]]:
        output, received = super().alltoall(tensor, splits, name, process_set)
        return self._record_rows(tensor, output, received, process_set), received

    def gather(self, tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet) -> Tensor:
        output, received = calls.gather(adapter, tensor, root_rank, name, process_set).run()
        return self._record_rows(tensor, output, received, process_set)

    def scatter(self, tensor: Tensor, root_rank: int, splits: Any, name: str | None, process_set: ProcessSet) -> Tensor:
        output, received = calls.scatter(adapter, tensor, root_rank, splits, name, process_set).run()
        return self._record_rows(tensor, output, received, process_set)

    def reduce(self, tensor: Tensor, root_rank: int, op: int, name: str | None, process_set: ProcessSet) -> Tensor:
        def backward(_: list[int], grads: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
            # The sum of no elements is 0, through which a second derivative reaches the allreduce on every rank.
            grad = grads[0] if grads[0].shape == shape else grads[0].sum().expand(shape)
            if op not in _STACKED:
                return self.allreduce([grad], None, op, 1.0, 1.0, process_set)
            totals = self.allreduce([grad], None, ReduceOp.Sum, 1.0, 1.0, process_set)
            return self._through_nonlinear(op, 1.0, inputs, totals, process_set)

        output = super().reduce(tensor, root_rank, op, name, process_set)
        shape = tensor.shape
        return _record([tensor], [output], backward, op in _STACKED)[0]

    def in_host_memory(self, tensor: Tensor, writable: bool) -> tuple[Tensor, Memory]:
        tensor, address = super().in_host_memory(tensor, writable)
        if not isinstance(address, OnDevice):
            return tensor, address
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return host if writable else host.copy_(tensor.detach()), host.data_ptr()

    def _record_rows(self, tensor: Tensor, output: Tensor, received: list[int], process_set: ProcessSet) -> Tensor:
        def backward(_: list[int], grads: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
            grad, _received = self.alltoall(grads[0], received, None, process_set)
            # Rows beyond the splits were not sent.
            return [grad if len(grad) == rows else torch.cat([grad, grad.new_zeros(rows - len(grad), *grad.shape[1:])])]

        rows = len(tensor)
        return _record([tensor], [output], backward)[0]

    def _through_nonlinear(
        self, op: int, prescale: float, inputs: Sequence[Tensor], grads: list[Tensor], process_set: ProcessSet
    ) -> list[Tensor]:
        """Repeats the reduction on all ranks' inputs, so that ties and zeros are treated as torch treats them."""
        if torch.is_grad_enabled():
            raise RuntimeError(f"A reduction with op {ReduceOp(op).name} has no second derivative. Use Sum or Average.")
        stacks = self.allgather([x.unsqueeze(0) for x in inputs], None, process_set)
        with torch.enable_grad():
            reduced = [_STACKED[op](stack.requires_grad_() * prescale, 0) for stack in stacks]
        return [grad[engine_of(process_set).me] for grad in torch.autograd.grad(reduced, stacks, grads)]


differentiable = Differentiable(adapter)
