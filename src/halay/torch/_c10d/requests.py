"""Turns each of torch's collectives into a request for the engine, once its arguments are checked.

Every function takes the call's `Setting` first. Roots are ranks within the group.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halay._engine.engine import Engine
from halay._plan import balance
from halay._request import ANY_ROWS, Address, Addresses, Kind, Request, pack_counts
from halay.torch._c10d.buffers import Buffers, check_alike
from halay.torch._c10d.signatures import Form, make, read_op
from halay.torch._tensors import adapter


class Setting(NamedTuple):
    function: str  # As the script knows it.
    engine: Engine
    buffers: Buffers

    @property
    def size(self) -> int:
        return len(self.engine.members.ranks)

    def root(self, argument: str, member: int) -> tuple[str, int]:
        if not 0 <= member < self.size:
            raise ValueError(f"{argument} is rank {member} of the group, which has only ranks 0 to {self.size - 1}.")
        return argument, self.engine.members.ranks[member]

    def check_one_for_each(self, items: Sequence[object], argument: str) -> None:
        if len(items) != self.size:
            raise ValueError(f"{argument} has {len(items)} entries, but needs one for each of {self.size} ranks.")


def barrier(at: Setting) -> Request:
    return Request(make(Kind.BARRIER, at.function, (), None))


def all_reduce(at: Setting, tensors: Sequence[Tensor], options: Any, dst: int | None = None) -> Request:
    """With `dst` only that rank gets the result."""
    gets_result = dst is None or dst == at.engine.me
    addresses = [at.buffers.write(tensor) if gets_result else at.buffers.read(tensor) for tensor in tensors]
    root = None if dst is None else at.root("dst", dst)
    signature = make(Kind.ALLREDUCE, at.function, _forms(tensors), at.buffers.device, read_op(options), root)
    if not gets_result:
        return Request(signature, None, addresses, [None] * len(tensors))
    return Request(signature, None, addresses, _without_repeats(tensors, addresses) if len(tensors) > 1 else addresses)


def broadcast(at: Setting, tensor: Tensor, src: int) -> Request:
    is_root = src == at.engine.me
    address = at.buffers.read(tensor) if is_root else at.buffers.write(tensor)
    signature = make(Kind.BROADCAST, at.function, _forms([tensor]), at.buffers.device, None, at.root("src", src))
    return Request(signature, None, [address], [None if is_root else address])


def all_gather_single(at: Setting, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Request:
    for output, tensor in _pairs(outputs, inputs):
        _check_multiple(output, "output", tensor, "input", at.size)
    return _all_gather(at, inputs, [at.buffers.write(output) for output in outputs], _forms(inputs))


def all_gather(at: Setting, outputs: Sequence[Tensor], tensor: Tensor) -> Request:
    at.check_one_for_each(outputs, "tensor_list")
    _check_same_size(outputs[at.engine.me], "this rank's entry in tensor_list", tensor, "tensor")
    target, sizes = at.buffers.join(outputs, tensor, is_written=True), _sizes_if_uneven(outputs)
    if sizes and tensor.data_ptr() != outputs[at.engine.me].data_ptr():
        (tensor,) = _apart_from(outputs, [tensor])
    return _all_gather(at, [tensor], [target], ((tensor.dtype, ANY_ROWS if sizes else tensor.numel()),), sizes)


def all_gather_coalesced(at: Setting, lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> Request:
    at.check_one_for_each(lists, "output_tensor_lists")
    for outputs in lists:
        for output, tensor in _pairs(outputs, inputs):
            _check_same_size(output, "an output", tensor, "its input")
    columns = zip(zip(*lists, strict=True), inputs, strict=True)
    targets = [at.buffers.join(column, tensor, is_written=True) for column, tensor in columns]
    return _all_gather(at, inputs, targets, _forms(inputs))


def reduce_scatter_single(at: Setting, outputs: Sequence[Tensor], inputs: Sequence[Tensor], options: Any) -> Request:
    for output, tensor in _pairs(outputs, inputs):
        _check_multiple(tensor, "input", output, "output", at.size)
    sources, targets = list(map(at.buffers.read, inputs)), list(map(at.buffers.write, outputs))
    signature = make(Kind.REDUCESCATTER, at.function, _forms(inputs), at.buffers.device, read_op(options))
    return Request(signature, None, sources, targets)


def reduce_scatter(at: Setting, output: Tensor, inputs: Sequence[Tensor], options: Any) -> Request:
    at.check_one_for_each(inputs, "input_list")
    _check_same_size(inputs[at.engine.me], "this rank's entry in input_list", output, "output")
    source, target = at.buffers.join(inputs, output, is_written=False), at.buffers.write(output)
    forms, sizes = ((output.dtype, sum(map(Tensor.numel, inputs))),), _sizes_if_uneven(inputs)
    signature = make(Kind.REDUCESCATTER, at.function, forms, at.buffers.device, read_op(options), None, sizes)
    return Request(signature, None, [source], [target], splits=sizes)


def all_to_all_single(
    at: Setting, output: Tensor, tensor: Tensor, output_splits: Sequence[int], input_splits: Sequence[int]
) -> Request:
    check_alike(output, tensor)
    sent, expected = _split(at, tensor, "input", input_splits), _split(at, output, "output", output_splits)
    if len({*sent, *expected}) > 1 or 0 < abs(tensor.data_ptr() - output.data_ptr()) < tensor.nbytes:
        (tensor,) = _apart_from([output], [tensor])
    return _swap(at, (tensor.dtype, ANY_ROWS), at.buffers.read(tensor), sent, at.buffers.write(output), expected)


def all_to_all(at: Setting, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Request:
    at.check_one_for_each(outputs, "output_tensor_list")
    at.check_one_for_each(inputs, "input_tensor_list")
    like = inputs[0]
    if len({*_sizes(inputs), *_sizes(outputs)}) > 1:
        inputs = _apart_from(outputs, inputs)
    source, target = at.buffers.join(inputs, like, is_written=False), at.buffers.join(outputs, like, is_written=True)
    return _swap(at, (like.dtype, ANY_ROWS), source, _sizes(inputs), target, _sizes(outputs))


def gather(at: Setting, outputs: Sequence[Tensor], tensor: Tensor, dst: int) -> Request:
    root, own, all_parts = at.root("dst", dst), *_parts_for_root(at, tensor, outputs, "gather_list", dst)
    source, target = at.buffers.read(tensor), at.buffers.join(outputs, tensor, is_written=True)
    return _swap(at, (tensor.dtype, tensor.numel()), source, own, target, all_parts, root)


def scatter(at: Setting, tensor: Tensor, inputs: Sequence[Tensor], src: int) -> Request:
    root, own, all_parts = at.root("src", src), *_parts_for_root(at, tensor, inputs, "scatter_list", src)
    source, target = at.buffers.join(inputs, tensor, is_written=False), at.buffers.write(tensor)
    return _swap(at, (tensor.dtype, tensor.numel()), source, all_parts, target, own, root)


def _all_gather(
    at: Setting, inputs: Sequence[Tensor], targets: Sequence[Any], forms: tuple[Form, ...], sizes: tuple[int, ...] = ()
) -> Request:
    sources = list(map(at.buffers.read, inputs))
    signature = make(Kind.ALLGATHER, at.function, forms, at.buffers.device, None, None, sizes)
    return Request(signature, None, sources, targets, pack_counts(_sizes(inputs)))


def _swap(
    at: Setting,
    form: Form,
    source: Any,
    sent: tuple[int, ...],
    target: Any,
    expected: tuple[int, ...],
    root: tuple[str, int] | None = None,
) -> Request:
    signature = make(Kind.ALLTOALL, at.function, (form,), at.buffers.device, None, root)
    payload = balance.payload(at.engine.me, sent, expected)
    return Request(signature, None, [source], [target], payload, splits=sent, expected=expected)


def _parts_for_root(
    at: Setting, tensor: Tensor, parts: Sequence[Tensor], argument: str, root: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """By member: the sizes that `tensor` takes up, and those of the root's list."""
    count = tensor.numel()
    own = tuple([count * (member == root) for member in range(at.size)])
    if root != at.engine.me:
        return own, (0,) * at.size
    at.check_one_for_each(parts, argument)
    for part in parts:
        _check_same_size(part, f"an entry of {argument}", tensor, "tensor")
    return own, (count,) * at.size


def _split(at: Setting, tensor: Tensor, argument: str, rows: Sequence[int]) -> tuple[int, ...]:
    """The number of elements for each member."""
    length = tensor.shape[0] if tensor.dim() else 1
    if not len(rows):
        if length % at.size:
            raise ValueError(
                f"{argument} has {length} rows, which do not divide evenly among {at.size} ranks. "
                f"Pass {argument}_split_sizes."
            )
        return (tensor.numel() // at.size,) * at.size
    counts = list(map(int, rows))
    at.check_one_for_each(counts, f"{argument}_split_sizes")
    if min(counts) < 0 or sum(counts) != length:
        raise ValueError(f"{argument}_split_sizes are {counts}. They must add up to the {length} rows of {argument}.")
    row = math.prod(tensor.shape[1:])
    return tuple([count * row for count in counts])


def _apart_from(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Unless the parts of one buffer line up, one would be overwritten before it is read."""
    written = {output.untyped_storage().data_ptr() for output in outputs}
    return [each.detach().clone() if each.untyped_storage().data_ptr() in written else each for each in inputs]


def _without_repeats(tensors: Sequence[Tensor], addresses: Sequence[Address]) -> Addresses:
    """Only the last mention of a tensor gets the result, which a later one would otherwise reduce again."""
    keys = [
        (address if type(address) is int else (id(tensor),), tensor.nbytes)
        for tensor, address in zip(tensors, addresses, strict=True)
    ]
    last = {key: index for index, key in enumerate(keys)}
    return [address if last[keys[index]] == index else None for index, address in enumerate(addresses)]


def _forms(tensors: Sequence[Tensor]) -> tuple[Form, ...]:
    if len(tensors) > 1 and len({adapter.is_on_device(tensor) and tensor.device for tensor in tensors}) > 1:
        raise ValueError("The tensors of a coalesced call must be on one device. Make a call for each device.")
    return tuple([(tensor.dtype, tensor.numel()) for tensor in tensors])


def _sizes(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.numel, tensors))


def _sizes_if_uneven(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    sizes = _sizes(tensors)
    return sizes if len(set(sizes)) > 1 else ()


def _pairs(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> "zip[tuple[Tensor, Tensor]]":
    if len(outputs) != len(inputs):
        raise ValueError(f"There are {len(outputs)} outputs for {len(inputs)} inputs. Pass one for each.")
    return zip(outputs, inputs, strict=True)


def _check_same_size(tensor: Tensor, name: str, other: Tensor, other_name: str) -> None:
    if tensor.numel() != other.numel():
        raise ValueError(f"{name} has {tensor.numel()} elements, but needs the {other.numel()} of {other_name}.")


def _check_multiple(whole: Tensor, name: str, part: Tensor, part_name: str, size: int) -> None:
    check_alike(whole, part)
    if whole.numel() != part.numel() * size:
        raise ValueError(
            f"{name} has {whole.numel()} elements, but needs {part.numel() * size}: "
            f"the {part.numel()} of {part_name} for each of {size} ranks."
        )
