"""Signatures that spell out the script's call, so that an error can quote each rank's. They are cached.

Only the number of elements counts, and not the shape, as with torch's own back ends.
"""

import functools
from typing import Any, TypeAlias

import torch
from torch.distributed import ReduceOp as TorchOp

from halay._request import ANY_ROWS, REDUCIBLE_DTYPES, Kind, ReduceOp, Signature, TensorSpec
from halay.torch._tensors import adapter

# A dtype and a number of elements, or ANY_ROWS.
Form: TypeAlias = tuple[torch.dtype, int]
# Its name in torch, and the factor of PREMUL_SUM.
Op: TypeAlias = tuple[str, float]

_OPS = {
    "SUM": ReduceOp.Sum,
    "AVG": ReduceOp.Average,
    "PRODUCT": ReduceOp.Product,
    "MIN": ReduceOp.Min,
    "MAX": ReduceOp.Max,
    "BAND": ReduceOp.BitwiseAnd,
    "BOR": ReduceOp.BitwiseOr,
    "BXOR": ReduceOp.BitwiseXor,
    "PREMUL_SUM": ReduceOp.Sum,
}
_PLAIN_OPS = {int(getattr(TorchOp.RedOpType, name)): (name, 1.0) for name in _OPS if name != "PREMUL_SUM"}
_SHOWN_FORMS = 8


def read_op(options: Any) -> Op:
    if (op := options.reduceOp) is None:
        return "SUM", 1.0
    if plain := _PLAIN_OPS.get(int(getattr(op, "op", op))):
        return plain
    state: Any = op.__getstate__() if isinstance(op, TorchOp) else (op, None)  # Only new releases have `factor`.
    kind, factor = state
    if factor is None:
        raise ValueError(f"{kind} is no reduction that can be carried out. PREMUL_SUM needs a factor: PREMUL_SUM(0.5).")
    return "PREMUL_SUM", float(factor)


@functools.lru_cache(1024)
def make(
    kind: Kind,
    function: str,
    forms: tuple[Form, ...],
    device: torch.device | None,
    op: Op | None = None,
    root: tuple[str, int] | None = None,
    sizes: tuple[int, ...] = (),
    about: str = "",
) -> Signature:
    """`root` is the name of that argument, and a rank of the job. `sizes` are the ranks' shares, if they differ.

    `about` describes the script's tensor, if `forms` are only its parts.
    """
    specs = [TensorSpec(*adapter.describe(dtype), (count,)) for dtype, count in forms]
    arguments = [f"{about} of {specs[-1].dtype}"] if about else [_describe(spec) for spec in specs]
    if len(arguments) > _SHOWN_FORMS:  # If only later ones differ, the error names the first of those.
        arguments[_SHOWN_FORMS:] = [f"{len(arguments) - _SHOWN_FORMS} more"]
    if sizes:
        arguments.append(f"sizes={list(sizes)}")
    if root:
        arguments.append("{}={}".format(*root))
    name, factor = op or ("SUM", 1.0)
    if op:
        arguments.append(f"op={name}({factor})" if name == "PREMUL_SUM" else f"op={name}")
        for spec in specs:
            _check_reducible(spec.dtype, name, device)
    note = ""
    if kind in (Kind.ALLGATHER, Kind.ALLTOALL):  # The engine takes their sizes from the request.
        note = f"tensors of {[count for _, count in forms]} elements"
        specs = [spec._replace(shape=(ANY_ROWS,)) for spec in specs]
    return Signature(
        kind,
        tuple(specs),
        _OPS[name],
        factor,
        root=root[1] if root else None,
        note=note,
        devices=(device.type,) * len(specs) if device else (),
        call=f"{function}({', '.join(arguments)})",
    )


def _describe(spec: TensorSpec) -> str:
    return spec.dtype if spec.shape == (ANY_ROWS,) else f"{spec.shape[0]} x {spec.dtype}"


def _check_reducible(dtype: str, op: str, device: torch.device | None) -> None:
    is_whole = "int" in dtype or dtype == "bool"
    if dtype not in REDUCIBLE_DTYPES:
        raise ValueError(f"Tensors of type {dtype} cannot be reduced. Convert them, to float32 for example.")
    if op in ("BAND", "BOR", "BXOR") and not is_whole:
        raise ValueError(f"ReduceOp.{op} works on integers and bool, not on {dtype}. Use view() to reduce the bits.")
    if op in ("BAND", "BOR", "BXOR") and device:
        raise ValueError(f"ReduceOp.{op} does not work on a {device.type} device. Use a tensor in host memory.")
    if (op == "PREMUL_SUM" and is_whole) or (op == "AVG" and dtype == "bool"):
        raise ValueError(f"ReduceOp.{op} does not work on {dtype}. Convert the tensor, to float32 for example.")
    if op in ("MIN", "MAX") and dtype.startswith("complex"):
        raise ValueError(f"Complex numbers have no order, so ReduceOp.{op} has no meaning. Reduce their abs().")
