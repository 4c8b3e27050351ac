"""Gives a reduction on a device the meaning that it has in host memory.

A back end adds, multiplies and compares a few dtypes, and each has its own way with NaN. So values are encoded as
something on which all back ends agree, and decoded afterwards. Nothing here reads a value on the host.
"""

import functools
import math

import torch
import torch.distributed as dist
from torch import Tensor

from halay._request import Layout, ReduceOp
from halay._transport.devices.packing import SIGNED

_OPS = {
    ReduceOp.Average: dist.ReduceOp.SUM,
    ReduceOp.Sum: dist.ReduceOp.SUM,
    ReduceOp.Min: dist.ReduceOp.MIN,
    ReduceOp.Max: dist.ReduceOp.MAX,
    ReduceOp.Product: dist.ReduceOp.PRODUCT,
}
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_LOW_BITS = 0xFFFFFFFF


class Encoding:
    """Values are a vector of `dtype`, which the methods may overwrite. The wire is what the back end reduces."""

    dtype: torch.dtype
    # What adds nothing to the result.
    identity: float
    # Elements on the wire for each value.
    width = 1

    def __init__(self, layout: Layout, members: int) -> None:
        self.op = _OPS[layout.op]
        self._layout = layout
        self._members = members
        self._divisor = members if layout.op is ReduceOp.Average else 1

    def prescale(self, values: Tensor) -> Tensor:
        return values

    def fill_identity(self, values: Tensor) -> None:
        values.fill_(self.identity)

    def encode(self, values: Tensor) -> Tensor:
        return values

    def decode(self, wire: Tensor) -> Tensor:
        return wire


class _Truths(Encoding):
    dtype = torch.int8

    def __init__(self, layout: Layout, members: int) -> None:
        super().__init__(layout, members)
        is_any = layout.op in (ReduceOp.Sum, ReduceOp.Max)
        self.op, self.identity = (dist.ReduceOp.MAX, 0) if is_any else (dist.ReduceOp.MIN, 1)


class _Floats(Encoding):
    def __init__(self, layout: Layout, members: int) -> None:
        super().__init__(layout, members)
        self.dtype = getattr(torch, _COMPLEX_PARTS.get(layout.dtype, layout.dtype))
        self.identity = {ReduceOp.Product: 1.0, ReduceOp.Min: math.inf, ReduceOp.Max: -math.inf}.get(layout.op, 0.0)

    def prescale(self, values: Tensor) -> Tensor:
        return _times(values, self._layout.prescale)


class _FloatSum(_Floats):
    """16-bit floats stay 16 bits wide, or compression would save nothing."""

    def __init__(self, layout: Layout, members: int) -> None:
        super().__init__(layout, members)
        # A float16 sum could overflow before it is scaled down. So part of that comes first, as a power of two.
        reduction = min(members, self._divisor / (abs(layout.postscale) or 1))
        self._headroom = 2 ** math.ceil(math.log2(reduction)) if self.dtype is torch.float16 and reduction > 1 else 1

    def encode(self, values: Tensor) -> Tensor:
        return _times(values, 1 / self._headroom)

    def decode(self, wire: Tensor) -> Tensor:
        factor = self._layout.postscale * self._headroom
        if self.dtype.itemsize == 2 or self._divisor.bit_count() == 1:
            return _times(wire, factor / self._divisor)
        return _divide(_times(wire, factor), self._divisor)


class _FloatProduct(_Floats):
    def encode(self, values: Tensor) -> Tensor:
        return values.float() if self.dtype.itemsize == 2 else values

    def decode(self, wire: Tensor) -> Tensor:
        return _times(wire, self._layout.postscale).to(self.dtype)


class ComplexProduct(_FloatProduct):
    """No back end has it, so each member multiplies all members' numbers."""

    def fill_identity(self, values: Tensor) -> None:
        values[::2].fill_(1)
        values[1::2].fill_(0)

    def combine(self, wires: Tensor) -> Tensor:
        numbers = torch.view_as_complex(wires.view(self._members, -1, 2))
        return torch.view_as_real(functools.reduce(torch.mul, numbers.unbind())).view(-1)


class _FloatExtreme(_Floats):
    """Floats travel as integers of the same order, among which a NaN is the one that wins."""

    def encode(self, values: Tensor) -> Tensor:
        keys = self._flip(values.view(SIGNED[self.dtype.itemsize]))
        limits = torch.iinfo(keys.dtype)
        return _at_least_32_bits(keys.masked_fill_(values.isnan(), limits.min if self.identity > 0 else limits.max))

    def decode(self, wire: Tensor) -> Tensor:
        return _times(self._flip(wire.to(SIGNED[self.dtype.itemsize])).view(self.dtype), self._layout.postscale)

    @staticmethod
    def _flip(bits: Tensor) -> Tensor:
        return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


class _Integers(Encoding):
    """Unsigned integers are held as the signed ones with the same bits, since torch can do little with them."""

    def __init__(self, layout: Layout, members: int) -> None:
        super().__init__(layout, members)
        self._is_unsigned = layout.dtype.startswith("u")
        self._bits = int(layout.dtype.lstrip("uint"))
        self.dtype = SIGNED[self._bits // 8]
        limits = torch.iinfo(self.dtype)
        least, most = (0, -1) if self._is_unsigned else (limits.min, limits.max)
        self.identity = {ReduceOp.Product: 1, ReduceOp.Min: most, ReduceOp.Max: least}.get(layout.op, 0)
        # With the top bit flipped, signed integers have the order of the unsigned ones.
        self._top_bit = limits.min if self._is_unsigned and layout.op in (ReduceOp.Min, ReduceOp.Max) else 0

    def prescale(self, values: Tensor) -> Tensor:
        return self._times(values, self._layout.prescale)

    def encode(self, values: Tensor) -> Tensor:
        return _at_least_32_bits(values.bitwise_xor_(self._top_bit) if self._top_bit else values)

    def decode(self, wire: Tensor) -> Tensor:
        values = wire.to(self.dtype)
        return self._times(values.bitwise_xor_(self._top_bit) if self._top_bit else values, self._layout.postscale)

    def _times(self, values: Tensor, factor: float) -> Tensor:
        return values if factor == 1 else self._scale(*self._halves(values), factor, 1)

    def _widen(self, values: Tensor) -> Tensor:
        wide = values.to(torch.int64)
        return wide & ((1 << self._bits) - 1) if self._is_unsigned and self._bits < 64 else wide

    def _halves(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each value is `high * 2**32 + low`."""
        wide = self._widen(values)
        return (wide >> 32) & _LOW_BITS if self._is_unsigned else wide >> 32, wide & _LOW_BITS

    def _scale(self, high: Tensor, low: Tensor, factor: float, divisor: int) -> Tensor:
        """Cut toward zero, and held within the range."""
        scaled = _divide((high.double() * 2.0**32 + low.double()) * factor, divisor)
        least = 0.0 if self._is_unsigned else -(2.0 ** (self._bits - 1))
        beyond = least + 2.0**self._bits
        inside = scaled.clamp(least, math.nextafter(beyond, 0))
        wide = torch.where(inside >= 2.0**63, inside - 2.0**64, inside).to(torch.int64)
        most = -1 if self._is_unsigned else torch.iinfo(self.dtype).max
        return wide.to(self.dtype).masked_fill_(scaled >= beyond, most)


class _ScaledIntegerSum(_Integers):
    """The sum must not wrap around before it is divided, so it is taken in a wider form."""

    def __init__(self, layout: Layout, members: int) -> None:
        super().__init__(layout, members)
        self.width = 2 if self._bits == 64 else 1

    def encode(self, values: Tensor) -> Tensor:
        return torch.stack(self._halves(values), 1).view(-1) if self.width == 2 else self._widen(values)

    def decode(self, wire: Tensor) -> Tensor:
        high, low = (wire[::2], wire[1::2]) if self.width == 2 else (0, wire)
        high, low = high + (low >> 32), low & _LOW_BITS
        if self._layout.postscale != 1:
            return self._scale(high, low, self._layout.postscale, self._divisor)
        # Long division, with digits of 32 bits. It rounds down, which for a negative sum is away from zero.
        rest = ((high % self._divisor) << 32) + low
        floor = ((high // self._divisor) << 32) + rest // self._divisor
        return (floor + ((high < 0) & (rest % self._divisor != 0))).to(self.dtype)


@functools.lru_cache(256)
def choose_encoding(layout: Layout, members: int) -> Encoding:
    is_sum = layout.op in (ReduceOp.Sum, ReduceOp.Average)
    if layout.dtype == "bool":
        return _Truths(layout, members)
    if "int" in layout.dtype:
        is_scaled = layout.op is ReduceOp.Average or layout.postscale != 1
        return (_ScaledIntegerSum if is_sum and is_scaled else _Integers)(layout, members)
    if layout.op is ReduceOp.Product:
        return (ComplexProduct if layout.dtype in _COMPLEX_PARTS else _FloatProduct)(layout, members)
    return (_FloatSum if is_sum else _FloatExtreme)(layout, members)


def _times(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.mul_(factor)


def _divide(values: Tensor, divisor: int) -> Tensor:
    """By a tensor: given a number, a GPU multiplies by its reciprocal, which rounds twice."""
    return values if divisor == 1 else values.div_(values.new_full((), divisor))


def _at_least_32_bits(integers: Tensor) -> Tensor:
    """NCCL has no int16. It does have int8."""
    return integers.int() if integers.dtype is torch.int16 else integers
