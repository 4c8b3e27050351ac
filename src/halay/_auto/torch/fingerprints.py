"""A few numbers that tell whether the ranks hold the same tensor.

They allow for rounding, since hosts with different processors or thread counts differ in the last bits.
"""

import functools
import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from halay._auto.torch._compat import is_ordinary

# A form that must be equal, sums that must be close, and how close.
Fingerprint = tuple[object, tuple[float, ...], float]

_SAMPLED = 4096
_HUGE = 1e9


def of_tensor(tensor: Tensor) -> Fingerprint:
    if not is_ordinary(tensor) or not tensor.numel():
        return str(tensor.dtype), (), 0.0
    values, form = tensor.detach(), (str(tensor.dtype), tuple(tensor.shape))
    if not values.is_floating_point() and not values.is_complex():
        return (*form, zlib.crc32(values.cpu().contiguous().numpy().data)), (), 0.0
    tolerance = max(1e-5, 4 * torch.finfo(values.dtype).eps)
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    table = values.reshape(values.shape[0] if values.dim() else 1, -1).float()
    sums = _project(table)
    if not all(map(math.isfinite, sums)):  # A mask of -inf would hide everything else.
        sums = _project(table.nan_to_num().clamp(-_HUGE, _HUGE))
    return form, sums[1:], tolerance * sums[0]


def of_sample(tensor: Tensor) -> Fingerprint:
    return of_tensor(sample(tensor) if is_ordinary(tensor) else tensor)


def of_number(number: float) -> Fingerprint:
    return (None, (number,), 1e-5 * abs(number)) if math.isfinite(number) else (repr(number), (), 0.0)


def sample(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED | 1]


def first_stray(by_rank: Sequence[Sequence[Fingerprint]]) -> int | None:
    """The first rank that differs from rank 0."""
    for rank, own in enumerate(by_rank):
        if own != by_rank[0] and (len(own) != len(by_rank[0]) or not all(map(_is_close, by_rank[0], own))):
            return rank
    return None


def _is_close(first: Fingerprint, second: Fingerprint) -> bool:
    return first[0] == second[0] and all(abs(a - b) <= first[2] for a, b in zip(first[1], second[1], strict=True))


def _project(table: Tensor) -> tuple[float, ...]:
    """The size of the rows' weighted sums, and two weighted sums of those. A swap of rows changes them."""
    rows, columns = table.shape
    with torch.autocast(table.device.type, enabled=False):
        by_row = table.mv(_weights(columns.bit_length(), table.device)[0, :columns])
        sums = _weights(rows.bit_length(), table.device)[:, :rows].mv(by_row)
        return float(by_row.norm()), *sums.tolist()


@functools.lru_cache(maxsize=32)
def _weights(bits: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(bits)
    with torch.inference_mode(False):
        return torch.rand(2, 1 << bits, generator=generator, dtype=torch.float32, device="cpu").sub_(0.4).to(device)
