"""Carries out an instruction on arrays that stay on their device, by lending them to torch through DLPack."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from halay._graphs import execute
from halay._graphs.instruction import Action, Instruction
from halay._graphs.lending import can_lend
from halay._request import REDUCIBLE_DTYPES
from halay.jax._host import ArrayFrame

_DTYPES = {*REDUCIBLE_DTYPES, "float8_e4m3fn", "float8_e5m2"}
_PLACE_HOLDER = np.empty(0, np.int32)


def serves(platform: str, dtypes: Iterable[Any]) -> bool:
    return can_lend("cuda" if platform == "gpu" else platform) and all(dtype.name in _DTYPES for dtype in dtypes)


def serves_arrays(arrays: Sequence[Any]) -> bool:
    devices = {device for x in arrays if isinstance(x, jax.Array) for device in x.devices()}
    return len(devices) == 1 and serves(devices.pop().platform, (x.dtype for x in arrays))


def run_eagerly(instruction: Instruction, *operands: Any) -> list[Any]:
    """The host waits here, as neither JAX's allocator nor torch's knows of the other's streams."""
    from halay._graphs.dlpack import LentFrame, Loan

    count = _count_tensors(instruction, operands)
    loan = Loan({position: jnp.asarray(x) for position, x in enumerate(operands[:count])})
    host = ArrayFrame(instruction, [_PLACE_HOLDER] * count + list(operands[count:]), has_fixed_shapes=False)
    execute.carry_out(instruction, LentFrame(host, loan))
    loan.wait()
    copies = [jax.dlpack.from_dlpack(loan.results[position], copy=True) for position in range(count)]
    return [*jax.block_until_ready(copies), *host.results[count:]]


def run_compiled(instruction: Instruction, stream: int | None, operands: Sequence[Any], results: Sequence[Any]) -> None:
    """XLA owns all the buffers, and goes on with its stream as soon as the work is launched."""
    from halay._graphs.dlpack import LentFrame, Loan, fill

    count = _count_tensors(instruction, operands)
    loan = Loan(dict(enumerate(operands[:count])), dict(enumerate(results[:count])))
    host = ArrayFrame(instruction, [_PLACE_HOLDER] * len(operands), has_fixed_shapes=True)  # No splits are given.
    with loan.on_stream(stream):
        if failure := execute.run(instruction, LentFrame(host, loan)):
            raise RuntimeError(failure[1])
        for result, counts in zip(results[count:], host.results[count:], strict=True):
            fill(result, counts)


def _count_tensors(instruction: Instruction, operands: Sequence[Any]) -> int:
    return 1 if instruction.action is Action.ALLTOALL else len(operands)
