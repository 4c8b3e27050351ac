"""What a call has produced, and whether two runs differ by more than rounding."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import halay.torch as hvd
from halay._auto.torch._compat import gradient_hooks, is_ordinary
from halay._auto.torch.axes import Obstacle
from halay._auto.torch.fingerprints import sample
from halay._auto.torch.memory import Generators

# Rounding grows on the way back through a deep network, and a ReLU at its kink may go either way.
_GRADIENT_SLACK = 30
# Some gradients are nothing but rounding, as is that of a bias before a batch norm.
_NEGLIGIBLE = 0.01


class Outcome:
    def __init__(self, results: list[Tensor], others: list[Any], buffers: list[Tensor]) -> None:
        self._results = [result.detach() for result in results]
        self._others = others
        self._buffers = [sample(buffer).clone() for buffer in buffers]
        self._generators = Generators().digest
        self._gradients: list[Tensor] = []
        self.has_idle_weights = False
        self._tolerance = max(map(_tolerance, (*results, *buffers)), default=0.0)

    def add_gradients(self, results: list[Tensor], sources: list[Tensor], is_averaged: bool = False) -> None:
        """They show what a layer that starts at zero hides from the results, and what a custom backward does."""
        results = [result for result in results if result.requires_grad and is_ordinary(result)]
        sources = [source for source in sources if source.requires_grad and is_ordinary(source)]
        if not results or not sources:
            return
        generator = torch.Generator().manual_seed(0)
        seeds = [_noise(result, generator) for result in results]
        try:
            with _without_hooks(sources):
                found = torch.autograd.grad(results, sources, seeds, retain_graph=True, allow_unused=True)
        except (torch.OutOfMemoryError, hvd.HorovodInternalError):
            raise
        except RuntimeError as error:
            raise Obstacle(f"its gradients cannot be checked: {str(error).partition('.')[0]}") from None
        self.has_idle_weights = any(each is not None and not each.to_dense().any() for each in found)
        samples = [
            torch.zeros_like(sample(source)) if gradient is None else sample(gradient.to_dense()).clone()
            for source, gradient in zip(sources, found, strict=True)
        ]
        self._gradients = hvd.grouped_allreduce(samples) if is_averaged else samples

    def difference(self, split: "Outcome") -> str:
        if len(self._others) != len(split._others) or not all(map(_is_equal, self._others, split._others)):
            return "it returns a value that depends on all rows"
        if self._generators != split._generators:
            return "it draws other random numbers for a share of the rows"
        for what, ours, theirs in (("result", self._results, split._results), ("state", self._buffers, split._buffers)):
            for whole, gathered in zip(ours, theirs, strict=True):
                # A running mean may be nothing but rounding too.
                floor = 0.0 if what == "result" else _NEGLIGIBLE
                if not _is_close(whole, gathered, self._tolerance, floor):
                    return f"its {what} for one row depends on the other rows"
        floor = _NEGLIGIBLE * max(map(_size, self._gradients), default=0.0)
        for whole, averaged in zip(self._gradients, split._gradients, strict=False):
            if not _is_close(whole, averaged, min(0.25, _GRADIENT_SLACK * self._tolerance), floor):
                return "its gradient for one row depends on the other rows"
        return ""


def _tolerance(tensor: Tensor) -> float:
    is_half = tensor.is_floating_point() and tensor.element_size() <= 2
    if is_half or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return 0.05
    if tensor.dtype is torch.float64:
        return 1e-6
    # A GPU may multiply float32 with ten bits.
    return 0.0 if not tensor.is_floating_point() and not tensor.is_complex() else 5e-4 if tensor.is_cpu else 1e-2


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Large where the type allows, so that a hook which clips gradients has something to clip."""
    period = torch.randn(10007, generator=generator, dtype=torch.float32, device="cpu").to(like.device, like.dtype)
    period *= 64 if like.element_size() > 2 else 2**-4
    return period.repeat(like.numel() // len(period) + 1)[: like.numel()].view(like.shape)


def _size(tensor: Tensor) -> float:
    """The root of the mean square."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return float(wide.norm()) / math.sqrt(max(1, tensor.numel()))


def _is_close(whole: Tensor, split: Tensor, tolerance: float, floor: float) -> bool:
    if whole.shape != split.shape or whole.dtype != split.dtype:
        return False
    if not whole.is_floating_point() and not whole.is_complex():
        # An argmax may go either way at a tie.
        return int((whole != split).sum()) <= whole.numel() // 1000
    usual = whole.abs() < 1e30  # Masks hold infinities, or the lowest number there is.
    if not bool(usual.all()):
        if not torch.equal(usual, split.abs() < 1e30):
            return False
        whole, split = whole[usual], split[usual]
    return _size(whole - split) <= tolerance * (_size(whole) + floor)


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return bool(np.isclose(first, second, rtol=1e-4, atol=0, equal_nan=True))
    try:
        return first is second or bool(np.array_equal(first, second))
    except Exception:
        return False


@contextlib.contextmanager
def _without_hooks(leaves: list[Tensor]) -> Iterator[None]:
    saved = [(hooks, dict(hooks)) for hooks in map(gradient_hooks, leaves) if hooks]
    for hooks, _ in saved:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in saved:
            hooks.update(entries)
