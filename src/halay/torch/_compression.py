import torch
from torch import Tensor

from halay._api.compression import NoneCompressor


class _Cast:
    _dtype: torch.dtype

    @classmethod
    def compress(cls, tensor: Tensor) -> tuple[Tensor, torch.dtype | None]:
        # What is no tensor goes on to the collective, which refuses it on every rank.
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            return tensor.to(cls._dtype), tensor.dtype
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: torch.dtype | None) -> Tensor:
        return tensor if ctx is None else tensor.to(ctx)


class FP16Compressor(_Cast):
    """Sends floating-point tensors as float16."""

    _dtype = torch.float16


class BF16Compressor(_Cast):
    """Sends floating-point tensors as bfloat16, which keeps float32's range."""

    _dtype = torch.bfloat16


class Compression:
    """The choices for the `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
