from typing import Any

import jax
import jax.numpy as jnp

from halay._api.compression import NoneCompressor


class _Rounding:
    """Sends floating-point arrays in a type of 16 bits."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype

    def compress(self, tensor: jax.Array) -> tuple[jax.Array, Any]:
        is_wider = jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize > 2
        return tensor.astype(self._dtype) if is_wider else tensor, tensor.dtype

    def decompress(self, tensor: jax.Array, ctx: Any) -> jax.Array:
        return tensor.astype(ctx)


class Compression:
    """The choices for the `compression` argument."""

    none = NoneCompressor
    fp16 = _Rounding(jnp.float16)
    bf16 = _Rounding(jnp.bfloat16)
