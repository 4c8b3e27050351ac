from typing import Any

import jax
import jax.numpy as jnp

from halay._api.compression import NoneCompressor


class _Cast:
    _dtype: Any

    @classmethod
    def compress(cls, tensor: jax.Array) -> tuple[jax.Array, Any]:
        is_wider = jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize > 2
        return tensor.astype(cls._dtype) if is_wider else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: jax.Array, ctx: Any) -> jax.Array:
        return tensor.astype(ctx)


class FP16Compressor(_Cast):
    """Sends floating-point arrays as float16."""

    _dtype = jnp.float16


class BF16Compressor(_Cast):
    """Sends floating-point arrays as bfloat16, which keeps float32's range."""

    _dtype = jnp.bfloat16


class Compression:
    """The choices for the `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
