from typing import Any

import numpy as np

from halay._api.compression import NoneCompressor
from halay.numpy._arrays import Array


class FP16Compressor:
    """Sends floating-point arrays as float16."""

    @staticmethod
    def compress(tensor: Array) -> tuple[Array, np.dtype[Any]]:
        array = np.asarray(tensor)
        return array.astype(np.float16, copy=False) if array.dtype.kind == "f" else array, array.dtype

    @staticmethod
    def decompress(tensor: Array, ctx: np.dtype[Any]) -> Array:
        return tensor.astype(ctx, copy=False)


class Compression:
    """The choices for the `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
