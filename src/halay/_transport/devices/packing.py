"""Joins tensors into one vector and parts them again, with few kernels and whatever their dtypes and strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Every dtype travels as integers, which any back end takes, and which autocast leaves alone.
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def flatten(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The tensor's bytes as a vector of `dtype`. It shares the tensor's memory where it can."""
    if not tensor.numel():
        return torch.empty(0, dtype=dtype, device=device)
    return tensor.to(device).contiguous().as_strided((tensor.numel(),), (1,)).view(dtype)


def pack(
    sources: Sequence[Tensor | None],
    targets: Sequence[Tensor | None],
    lengths: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """The sources end to end, in a vector that may be overwritten: a lone target itself, if it is fit for that."""
    source, target = sources[0], targets[0]
    if len(sources) == 1 and target is not None and _is_vector(target, device):
        if source is not None and source is not target:
            target.copy_(source)
        return flatten(target, dtype, device)
    if all(source is None for source in sources):
        return torch.empty(sum(lengths), dtype=dtype, device=device)
    return torch.cat(
        [
            torch.empty(length, dtype=dtype, device=device) if source is None else flatten(source, dtype, device)
            for source, length in zip(sources, lengths, strict=True)
        ]
    )


def unpack(vector: Tensor, targets: Sequence[Tensor | None], lengths: Sequence[int]) -> None:
    vectors = [flatten(t, vector.dtype, t.device) for t in targets if t is not None and _is_vector(t, vector.device)]
    if len(vectors) == len(targets):
        if len(vectors) > 1 or vectors[0].data_ptr() != vector.data_ptr():
            torch.split_with_sizes_copy(vector, lengths, out=vectors)
        return
    for target, part in zip(targets, vector.split(list(lengths)), strict=True):
        if target is not None and target.numel():
            # A copy, because the part may not be aligned for the target's dtype.
            assign(target, part.clone().view(target.dtype).view(target.shape))


def assign(target: Tensor, values: Tensor) -> None:
    """As `copy_`, which refuses an expanded tensor. A module may have one as a buffer."""
    once = tuple(slice(-1, None) if stride == 0 else slice(None) for stride in target.stride())
    target[once].copy_(values[once])


def pad(vector: Tensor, lengths: Sequence[int]) -> Tensor:
    """Make the parts of a vector equally long, as NCCL's allgather and reduce-scatter need."""
    longest = max(lengths)
    if min(lengths) == longest:
        return vector
    table = vector.new_zeros((len(lengths), longest))
    torch.split_with_sizes_copy(vector, lengths, out=[row[:n] for row, n in zip(table, lengths, strict=True)])
    return table.view(-1)


def _is_vector(tensor: Tensor, device: torch.device) -> bool:
    return tensor.is_contiguous() and tensor.device == device
