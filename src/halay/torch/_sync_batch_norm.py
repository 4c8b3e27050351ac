"""Batch normalisation over the rows of all ranks."""

from typing import Any

import torch
from torch import Tensor

from halay._api.basics import rank, size
from halay._api.calls import Preparing
from halay._request import Kind, ReduceOp
from halay._runtime.process_sets import global_process_set
from halay.torch._autograd import differentiable
from halay.torch._compat import BatchNorm, runs_eagerly


class SyncBatchNorm(BatchNorm):
    """Equals torch.nn.BatchNorm1d, 2d or 3d on the joined batch. A rank may have any number of rows, or none."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.running_mean is not None) or size() == 1:
            return super().forward(input)
        return self._normalise_across_ranks(input)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(f"Expected an input of shape (rows, {self.num_features}, ...), got {tuple(input.shape)}.")

    @runs_eagerly
    def _normalise_across_ranks(self, input: Tensor) -> Tensor:
        with Preparing(Kind.ALLREDUCE, None, global_process_set):
            self._check_input_dim(input)
        momentum: Any = self.momentum
        is_tracking = self.training and self.track_running_stats
        batches = self.num_batches_tracked if is_tracking else None
        if momentum is None:
            momentum = 0.0 if batches is None else (batches + 1).double().reciprocal()
        running = (self.running_mean, self.running_var) if is_tracking else (None, None)
        output = batch_norm(input, *running, self.weight, self.bias, momentum, self.eps)
        if batches is not None:
            batches.add_(1)
        return output


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: Any,
    eps: float,
) -> Tensor:
    """As `torch.nn.functional.batch_norm` in training, on the rows of all ranks."""
    with torch.no_grad():
        count, mean, variance = _joint_statistics(input)
        for running, value in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None:  # Through `data`, since torch's own update doesn't count as a change either.
                running.data.copy_(running + momentum * (value - running))
    output: Tensor = _Normalise.apply(input, weight, bias, mean, variance, count, eps)
    return output


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, variance)
        ctx.count, ctx.eps = count, eps
        weight, bias = (None if value is None else value.to(mean.dtype) for value in (weight, bias))
        return torch.batch_norm(input.to(mean.dtype), weight, bias, mean, variance, False, 0.0, eps, False).to(
            input.dtype
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance = ctx.saved_tensors
        input, grad = input.to(mean.dtype), grad.to(mean.dtype)
        axes, per_channel = _axes(input), (-1, *[1] * (input.dim() - 2))
        if torch.is_grad_enabled():  # For a second derivative, autograd must see how the statistics came about.
            centred = input - (_sum_over_ranks(input.sum(axes)) / ctx.count).to(mean.dtype).view(per_channel)
            variance = (_sum_over_ranks(centred.square().sum(axes)) / ctx.count).to(mean.dtype)
        else:
            centred = input - mean.view(per_channel)
        scale = torch.rsqrt(variance + ctx.eps)
        # The parameters' gradients stay local, as every layer's do: the optimizer reduces them.
        weight_grad, bias_grad = (grad * centred).sum(axes) * scale, grad.sum(axes)
        input_grad = None
        if ctx.needs_input_grad[0]:
            along, offset = (_sum_over_ranks(torch.stack([weight_grad, bias_grad])) / ctx.count).to(mean.dtype)
            slope = -(along * scale).view(per_channel)
            input_grad = centred * slope if torch.is_grad_enabled() else centred.mul_(slope)
            input_grad.add_(grad).sub_(offset.view(per_channel))
            input_grad.mul_((scale if weight is None else scale * weight).view(per_channel))
        _, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        return (input_grad, weight_grad if wants_weight else None, bias_grad if wants_bias else None, *[None] * 4)


def _joint_statistics(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Combines each rank's count, mean and variance. Sums of squares would lose a small variance."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    channels = input.shape[1]
    # An allgather in the form of an allreduce, which also works while other ranks have joined.
    table = torch.zeros((size(), 3, channels), dtype=torch.float64, device=input.device)
    if input.numel():
        mean, variance = torch.batch_norm_update_stats(input.to(dtype), None, None, 0.0)  # Quicker than var_mean.
        table[rank()] = torch.stack([torch.full_like(table[0, 0], input.numel() // channels), mean, variance])
    counts, means, variances = _sum_over_ranks(table).unbind(1)
    count = counts[:, 0].sum()
    # Reading the count makes the host wait for a GPU, and only a rank with less than two values can be concerned.
    if input.numel() < 2 * channels and count < 2:
        raise ValueError(f"Expected more than 1 value per channel over all ranks when training, got {int(count)}.")
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean).square())).sum(0) / count
    return count, mean.to(dtype), variance.to(dtype)


def _axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _sum_over_ranks(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        return differentiable.allreduce([tensor], None, ReduceOp.Sum, 1.0, 1.0, global_process_set)[0]
    return differentiable.allreduce_one(tensor, True, None, ReduceOp.Sum, 1.0, 1.0, global_process_set)
