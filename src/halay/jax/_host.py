"""Carries out an instruction on NumPy arrays: for eager calls, and for an accelerator that has no back end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from halay._graphs import execute
from halay._graphs.frames import Frame
from halay._graphs.instruction import Action, Instruction
from halay._native import address_of


class ArrayFrame(Frame):
    def __init__(self, instruction: Instruction, operands: Sequence[Any], has_fixed_shapes: bool) -> None:
        arrays = [np.asarray(x, order="C") for x in operands]
        dtypes = [x.dtype for x in arrays] + [np.int32] * (instruction.action is Action.ALLGATHER)
        forms = tuple(((x.dtype.name, x.itemsize), x.shape) for x in arrays)
        super().__init__(forms, [_address(x) for x in arrays])
        self.has_fixed_shapes = has_fixed_shapes
        self.results: list[Any] = [None] * len(dtypes)
        self._arrays = arrays
        self._dtypes = dtypes

    def output(self, index: int, shape: Sequence[int]) -> int:
        self.results[index] = np.empty(shape, self._dtypes[index])
        return _address(self.results[index])

    def outputs_like_inputs(self) -> list[int]:
        return [self.output(index, x.shape) for index, x in enumerate(self._arrays)]


def _address(array: Any) -> int:
    # As bytes, because NumPy gives no buffer of bfloat16.
    return address_of(array.reshape(-1).view(np.uint8))


def run(instruction: Instruction, operands: Sequence[Any], has_fixed_shapes: bool) -> list[Any]:
    """The operands and the results are as the instruction's `Action` describes."""
    frame = ArrayFrame(instruction, operands, has_fixed_shapes)
    execute.carry_out(instruction, frame)
    return frame.results
