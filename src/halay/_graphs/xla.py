"""Collectives inside XLA computations on the CPU, for TensorFlow's XLA and JAX's alike.

A collective is a custom call to `TARGET` with one string attribute, its encoded instruction, and row-major
operands and results as `Action` describes. One more operand and one more result come last, for a token: calls
block, so every rank must make them in one order.
"""

from collections.abc import Sequence

from halay import _native
from halay._graphs import execute
from halay._graphs.frames import Dtypes, Frame, check_compiled_shape
from halay._graphs.instruction import decode

TARGET = "halay_collective"

# XLA_FFI_DataType.
_DTYPES = Dtypes(
    {
        1: ("bool", 1),
        **{2 + power: (f"int{8 << power}", 1 << power) for power in range(4)},
        **{6 + power: (f"uint{8 << power}", 1 << power) for power in range(4)},
        **{10 + power: (f"float{16 << power}", 2 << power) for power in range(3)},
        15: ("complex64", 8),
        16: ("bfloat16", 2),
        18: ("complex128", 16),
        19: ("float8_e5m2", 1),
        20: ("float8_e4m3fn", 1),
    }
)


class _XlaFrame(Frame):
    has_fixed_shapes = True

    def __init__(self, operands: tuple[bytes, list[int]], results: tuple[bytes, list[int]]) -> None:
        super().__init__(_DTYPES.unpack(operands[0]), operands[1])
        self._result_forms, self._targets = results

    def output(self, index: int, shape: Sequence[int]) -> int:
        check_compiled_shape(_DTYPES.unpack(self._result_forms)[index][1], shape)
        return self._targets[index]

    def outputs_like_inputs(self) -> list[int]:
        return self._targets


def _on_execute(text: bytes, operands: tuple[bytes, list[int]], results: tuple[bytes, list[int]]) -> execute.Status:
    try:
        instruction = decode(text)
    except ValueError as error:
        return execute.status_for(error)
    return execute.run(instruction, _XlaFrame(operands, results))


# A capsule that holds the handler.
handler = _native.xla_handler(_on_execute)
