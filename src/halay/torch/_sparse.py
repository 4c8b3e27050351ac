"""Allreduce of sparse tensors, as an allgather of their entries."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from halay._api import calls
from halay._api.handles import Call, Handle
from halay._api.signatures import check_op
from halay._request import Kind, ReduceOp
from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.torch._compat import sparse_parts
from halay.torch._tensors import adapter


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Handle[Tensor]:
    """Start a Sum or Average of sparse COO tensors. Call the handle, or synchronize it, for the result."""
    return sparse_allreduce([tensor], name, op, process_set).then(lambda results: results[0]).start()


def sparse_allreduce(
    tensors: Sequence[Tensor], name: str | None, op: int, process_set: ProcessSet
) -> Call[list[Tensor]]:
    with calls.Preparing(Kind.ALLGATHER, name, process_set) as engine:
        known_op = check_op(op)
        if known_op not in (ReduceOp.Sum, ReduceOp.Average):
            raise ValueError(f"Sparse tensors can be summed or averaged. For op {known_op.name} use to_dense().")
        parts = list(_entries(tensors))
    shapes = [tuple(tensor.shape) for tensor in tensors]

    def assemble(result: tuple[list[Tensor], object]) -> list[Tensor]:
        gathered = result[0]
        return [
            torch.sparse_coo_tensor(
                indices.t().contiguous(),
                values / len(engine.members) if known_op is ReduceOp.Average else values,
                shape,
                check_invariants=False,
            )
            for indices, values, shape in zip(gathered[::2], gathered[1::2], shapes, strict=True)
        ]

    note = f"a sparse {known_op.name} of shape {', '.join(map(str, shapes))}"
    return calls.allgather(adapter, parts, name, process_set, note).then(assemble)


def empty_sparse(like: Tensor, sparse_dim: int) -> Tensor:
    indices = torch.empty((sparse_dim, 0), dtype=torch.int64, device=like.device)
    values = like.new_empty((0, *like.shape[sparse_dim:]))
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def _entries(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or not tensor.is_sparse:
            raise TypeError("sparse_allreduce_async takes a sparse COO tensor. Use to_sparse(), or allreduce_async.")
        indices, values = sparse_parts(tensor.detach())
        yield indices.t()
        yield values
