"""Registers Halay's two ops, and runs them when TensorFlow's executor calls."""

import functools
import struct
from collections.abc import Sequence

import tensorflow as tf

from halay import _native
from halay._graphs import execute
from halay._graphs.frames import Dtypes, Frame
from halay._graphs.instruction import Instruction, decode
from halay.tensorflow import _device
from halay.tensorflow._compat import LIBRARY

# Holds its executor thread until it is done, which is quickest, and safe where ops run in one order on all ranks.
BLOCKING_OP = "HalayCollective"
ASYNCHRONOUS_OP = "HalayAsyncCollective"
# Starts the names that Halay makes up.
GENERATED = "graph op "

_DTYPES = Dtypes(
    {
        dtype.as_datatype_enum: (dtype.name, dtype.size)
        for dtype in (
            *(tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128, tf.bool),
            *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
            *(tf.dtypes.experimental.float8_e4m3fn, tf.dtypes.experimental.float8_e5m2),
        )
    }
)


class _KernelFrame(Frame):
    has_fixed_shapes = False

    def __init__(self, context: int, packed_forms: bytes, sources: list[int]) -> None:
        super().__init__(_DTYPES.unpack(packed_forms), sources)
        self._context = context
        self._packed_forms = packed_forms

    def output(self, index: int, shape: Sequence[int]) -> int:
        form = struct.pack(f"={2 + len(shape)}q", 0, len(shape), *shape)  # The op knows the dtype.
        return _native.tensorflow_allocate(self._context, index, form, False)[0]

    def outputs_like_inputs(self) -> list[int]:
        return _native.tensorflow_allocate(self._context, 0, self._packed_forms, True)


def _on_compute(
    inputs: tuple[bytes, tuple[bytes, list[int]]], context: int, done: int, loop: int, iteration: int
) -> execute.Status:
    try:
        instruction = decode(inputs[0])
    except ValueError as error:  # A later Halay has saved the graph.
        return execute.status_for(error)
    frame = _KernelFrame(context, *inputs[1])
    if instruction.lent:
        return _compute_on_device(instruction, frame, context, done, loop, iteration)
    if not done:
        return execute.run(instruction, frame)
    finish = functools.partial(_native.tensorflow_finish, context, done)
    return execute.start(_in_iteration(instruction, loop, iteration), frame, finish)


def _compute_on_device(
    instruction: Instruction, host: Frame, context: int, done: int, loop: int, iteration: int
) -> execute.Status:
    ticket, frame = _device.redeem(host, instruction.lent[0])

    def settle(status: execute.Status) -> execute.Status:
        if status is not None:
            _device.cancel(ticket)  # Nothing will collect it.
        return status

    def finish(status: execute.Status) -> None:
        _native.tensorflow_finish(context, done, settle(status))

    if not done:
        return settle(execute.run(instruction, frame))
    return settle(execute.start(_in_iteration(instruction, loop, iteration), frame, finish))


def _in_iteration(instruction: Instruction, loop: int, iteration: int) -> Instruction:
    if (loop or iteration) and instruction.name is not None and instruction.name.startswith(GENERATED):
        # A session runs a loop's iterations side by side. A loop's id covers the iterations of those around it.
        return instruction._replace(name=f"{instruction.name}, iteration {iteration} of loop {loop:x}")
    return instruction


_native.tensorflow_register(LIBRARY, BLOCKING_OP, ASYNCHRONOUS_OP, _on_compute)
