"""Carries out an operation on spread tensors: as a view, on the pieces, or on gathered copies.

This runs below autograd, which therefore saves spread tensors for the backward pass, and no whole ones. The choice of
the way must be the same on all ranks, even where they have different numbers of rows.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halay._auto.shard import _compat, meetings, reductions
from halay._auto.shard._compat import Operation
from halay._auto.shard.store import Reinterpreted, Store, own_part
from halay._auto.shard.tensor import Spread, fills_store, flatten, is_aligned, span, view_in, wrap

Arguments = dict[str, Any]

# They work element by element, but are not tagged so.
_ELEMENTWISE = {"copy_", "fill_", "zero_", "masked_fill_", "clone", "_to_copy"}
_ELEMENTWISE |= {"empty_like", "zeros_like", "ones_like", "full_like"}
_ELEMENTWISE |= {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
_RANDOM_FILLS = {"uniform_", "normal_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_"}
_NEW = {"new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided"}
_RESHAPING = {"t_", "transpose_", "squeeze_", "unsqueeze_"}
# Views that change a sign as they read. They get a copy.
_NEGATING = {"_conj", "_neg_view"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


def dispatch(operation: Operation, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    name, names, _, is_composite = _compat.traits(operation)
    if is_composite:  # Only in inference mode do these arrive in one piece.
        return _compat.decompose(operation, *args, **kwargs)
    given = dict(zip(names, args, strict=False)) | kwargs
    if operation.is_view and name not in _NEGATING:
        return _view(operation, args, kwargs)
    if torch.Tag.inplace_view in operation.tags:
        if name not in _RESHAPING:
            raise RuntimeError(
                f"--shard has spread this tensor over the ranks, so {name}() cannot change its memory. "
                "Assign to its `.data` instead."
            )
        return _compat.apply_to_wrapper(operation, *args, **kwargs)
    if name.startswith(("_foreach_", "_fused_", _UNSCALE)) and isinstance(args[0], list) and len(args[0]) > 1:
        return _one_by_one(operation, given, len(args[0]))
    if targets := _written(operation, given):
        meetings.before_write()
    result = _compute(operation, given)
    for target in targets:
        target._halay_store.after_write()
    return result


def _compute(operation: Operation, given: Arguments) -> Any:
    for way in (_new, _on_pieces, reductions.reduce):
        if (result := way(operation, given)) is not NotImplemented:
            return result
    return _on_copies(operation, given)


def _view(operation: Operation, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    base, store = args[0], args[0]._halay_store
    is_expanded = base._halay_is_expanded or _compat.traits(operation).name == "expand"

    def make(layout: Tensor) -> Spread:
        view = wrap(store if layout.dtype == base.dtype else Reinterpreted(store, layout.dtype), layout)
        if is_expanded:
            view._halay_is_expanded = True
        return view

    # Autograd gives a view the version counter of its base, so both or neither must be inference tensors.
    with torch.inference_mode(base.is_inference()):
        hollow = view_in(torch.empty(store.count, dtype=base.dtype, device="meta"), 0, base)
        return _map(make, operation(hollow, *args[1:], **kwargs))


def _one_by_one(operation: Operation, given: Arguments, count: int) -> Any:
    """An optimizer's lists mix spread tensors with small ones, and must not be gathered all at once."""

    def entry(name: str, value: Any, index: int) -> Any:
        is_list = isinstance(value, list) or (name == "scalars" and isinstance(value, Tensor))
        return value[index : index + 1] if is_list else value

    results = [
        operation(**{name: entry(name, value, index) for name, value in given.items()}) for index in range(count)
    ]
    return None if results[0] is None else [result[0] for result in results]


def _new(operation: Operation, given: Arguments) -> Any:
    """`new_zeros` and the like need no values. Autograd makes a `.grad` so."""
    name, like = _compat.traits(operation).name, given.get("self")
    if name not in _NEW or not isinstance(like, Spread):
        return NotImplemented
    store = like._halay_store
    given = given | {"self": store.piece}
    if name == "new_empty_strided" and fills_store(like):
        layout = torch.empty_strided(given["size"], given["stride"], device="meta")
        if is_aligned(like, layout):
            piece = operation(**given | {"size": store.piece.shape, "stride": [1]})
            return wrap(Store(piece, store.count, store.label), layout)
    return operation(**given)


def _on_pieces(operation: Operation, given: Arguments) -> Any:
    name, _, written, _ = _compat.traits(operation)
    if not _is_elementwise(operation):
        return NotImplemented
    tensors = list(_tensors(given))
    spreads = [tensor for tensor in tensors if isinstance(tensor, Spread)]
    first = spreads[0]
    if not all(fills_store(tensor) and is_aligned(tensor, first) for tensor in spreads):
        return NotImplemented
    layout = given.get("memory_format")
    if layout not in (None, torch.preserve_format) and not first.is_contiguous(memory_format=layout):
        return NotImplemented
    if given.get("device") == torch.device("meta"):
        return operation(**given | {"self": torch.empty_strided(first.shape, first.stride(), device="meta")})
    targets = _tensors({name: given.get(name) for name in written if name != "found_inf"})
    if not all(isinstance(tensor, Spread) for tensor in targets):
        return NotImplemented
    # A backward formula may go on to write this rank's gradient into the result. Autograd's own sums never do.
    if not written and name != "add" and _compat.is_in_backward_formula():
        return NotImplemented
    plain = [tensor for tensor in tensors if not isinstance(tensor, Spread)]
    # A rank's own rows, or their gradient, say nothing of the other ranks' pieces.
    if plain and not (written or meetings.do_ranks_agree()):
        return NotImplemented
    if not all(tensor.layout is torch.strided and _broadcasts(tensor, first) for tensor in plain):
        return NotImplemented

    def piece(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Spread):
            return tensor._halay_store.piece
        return own_part(flatten(tensor, first)) if tensor.dim() and name != _UNSCALE else tensor

    store = first._halay_store
    result = operation(**{name: _map(piece, value) for name, value in given.items()})
    if name == _UNSCALE:
        given["found_inf"].fill_(max(store.exchange("the unscaling", given["found_inf"].item())))
    if written:
        return _returned(result, given, written)
    return _map(lambda piece: wrap(Store(piece, store.count, store.label), first), result)


def _is_elementwise(operation: Operation) -> bool:
    name = _compat.traits(operation).name
    if name.startswith("_foreach_"):
        name = name.removeprefix("_foreach_")
        return name not in ("norm", "max", "powsum", "mm")
    if name in _ELEMENTWISE or name == _UNSCALE:
        return True
    # `equal` has the tag, but gives one answer for all elements.
    tags = operation.tags
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags and name != "equal"


def _on_copies(operation: Operation, given: Arguments) -> Any:
    name, _, written, _ = _compat.traits(operation)
    spans: dict[Store, tuple[int, int]] = {}
    spreads = [tensor for tensor in _tensors(given) if isinstance(tensor, Spread)]
    for tensor in spreads:
        first, end = span(tensor)
        known = spans.get(tensor._halay_store, (first, end))
        spans[tensor._halay_store] = min(first, known[0]), max(end, known[1])
    if name in _RANDOM_FILLS and len(spreads) == 1 and spreads[0] is given["self"] and fills_store(spreads[0]):
        # Each rank draws all of the numbers, as the plain script does, and nothing needs to travel.
        copies = {store: (store.piece.new_empty(store.count), 0) for store in spans}
    else:
        copies = {store: store.gather(*ends) for store, ends in spans.items()}

    def copy(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Spread):
            return tensor
        # Some kernels keep more for the backward pass if a weight asks for a gradient.
        return view_in(*copies[tensor._halay_store], tensor).requires_grad_(tensor.requires_grad and not written)

    result = operation(**{name: _map(copy, value) for name, value in given.items()})
    for target in _written(operation, given):
        target._halay_store.keep(*copies[target._halay_store])
    return _returned(result, given, written) if written else result


def _returned(result: Any, given: Arguments, written: tuple[str, ...]) -> Any:
    """An operation that returns what it wrote to must return the spread tensor."""
    if isinstance(result, Tensor):
        return given[written[0]]
    if isinstance(result, tuple) and len(result) == len(written):
        return tuple(given[name] for name in written)
    return result


def _written(operation: Operation, given: Arguments) -> list[Spread]:
    targets = _tensors({name: given.get(name) for name in _compat.traits(operation).written})
    return [tensor for tensor in targets if isinstance(tensor, Spread)]


def _broadcasts(tensor: Tensor, to: Tensor) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(to.shape), strict=False)
    return tensor.dim() <= to.dim() and all(size in (1, goal) for size, goal in sizes)


def _tensors(given: Arguments) -> Iterator[Tensor]:
    for value in given.values():
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, Tensor):
                yield item


def _map(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_map(change, item) for item in value])
    return change(value) if isinstance(value, Tensor) else value
