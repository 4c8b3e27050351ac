"""The sum of sparse tensors, which DDP needs for an embedding with `sparse=True`: all ranks gather all entries."""

from typing import Any

import torch
from torch import Tensor

from halay._request import ANY_ROWS, Addresses, Kind, Payloads, Request, pack_counts, unpack_counts
from halay.torch._c10d.requests import Setting
from halay.torch._c10d.signatures import make, read_op


def all_reduce(at: Setting, tensor: Tensor, options: Any) -> Request:
    if (op := read_op(options)[0]) != "SUM":
        raise ValueError(f"Sparse tensors can only be summed, and not reduced by ReduceOp.{op}. Use to_dense().")
    own = tensor.detach().coalesce()
    parts = [own.indices().T.contiguous().cpu(), own.values().contiguous().cpu()]
    gathered: list[Tensor] = []

    def prepare(payloads: Payloads) -> tuple[Addresses, Addresses]:
        entries = sum(unpack_counts(payload)[2] for payload in payloads)
        gathered.extend(part.new_empty((entries, *part.shape[1:])) for part in parts)
        return [part.data_ptr() for part in parts], [whole.data_ptr() for whole in gathered]

    def total() -> Tensor:
        indices, values = gathered
        summed = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False).coalesce()
        return summed.to(tensor.device)

    at.buffers.write_later(tensor, total)
    shape = f"sparse {tuple(tensor.shape)} with {own.sparse_dim()} sparse dimension(s)"
    signature = make(Kind.ALLGATHER, at.function, tuple((part.dtype, ANY_ROWS) for part in parts), None, about=shape)
    return Request(signature, payload=pack_counts([*map(torch.numel, parts), len(parts[0])]), prepare=prepare)
