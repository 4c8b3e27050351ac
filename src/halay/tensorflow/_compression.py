from typing import Any

import tensorflow as tf

from halay._api.compression import NoneCompressor


class _Cast:
    _dtype: Any

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        return tf.cast(tensor, cls._dtype) if tensor.dtype.is_floating else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tf.cast(tensor, ctx)


class FP16Compressor(_Cast):
    """Sends floating-point tensors as float16."""

    _dtype = tf.float16


class BF16Compressor(_Cast):
    """Sends floating-point tensors as bfloat16, which keeps float32's range."""

    _dtype = tf.bfloat16


class Compression:
    """The choices for the `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
