"""A tensor whose memory is spread over the ranks, and which the script takes for an ordinary one."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from halay._auto.shard import _compat, meetings
from halay._auto.shard.store import Reinterpreted, Store, free_lodgings, lodger_of, own_part

_OWN_ATTRIBUTES = ("_halay_store", "_halay_is_expanded", _compat.PARAMETER_MARK)


class Spread(Tensor):
    """Its shape, strides and offset are those of the whole. Its views share its store, as they would a storage."""

    _halay_store: Store
    # Made by `expand`, usually to the size of the batch. If a rank has one row, that alone looks like no change.
    _halay_is_expanded = False
    # Set by the modules above this one.
    dispatch: ClassVar[Callable[[_compat.Operation, tuple[Any, ...], dict[str, Any]], Any]]
    recipe: ClassVar[Callable[["Spread", Any], Any]]

    __torch_function__ = _compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.dispatch(operation, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return _compat.own_data.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        meetings.before_write()
        if not isinstance(value, Spread):
            if value.is_meta:
                raise RuntimeError(
                    "--shard cannot set the `.data` of a spread tensor to a tensor on the meta device. "
                    "Assign a new nn.Parameter in its place."
                )
            free_lodgings()
            value = alias(value, self._halay_store.label)
        _compat.own_data.__set__(self, value)
        self._halay_store, self._halay_is_expanded = value._halay_store, value._halay_is_expanded

    def __deepcopy__(self, memo: dict[int, Any]) -> "Spread":
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy.")
        store = self._halay_store
        if id(store) not in memo:
            memo[id(store)] = store.clone()
        twin = wrap(memo[id(store)], self)
        twin.requires_grad = self.requires_grad
        vars(twin).update(copy.deepcopy(attributes(self), memo))
        if isinstance(self, torch.nn.Parameter):
            setattr(twin, _compat.PARAMETER_MARK, True)
        elif self.grad is not None:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, torch.nn.Parameter):
            return _compat.parameter_recipe(self.detach(), self.requires_grad, attributes(self))
        return Spread.recipe(self, protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if isinstance(self, torch.nn.Parameter):
            return repr(torch.nn.Parameter(whole(self), self.requires_grad))
        return repr(whole(self).requires_grad_(self.requires_grad))

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.dim() == 0 else object.__format__(self, specification)

    def tolist(self) -> Any:
        return whole(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = whole(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return whole(self).requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def data_ptr(self) -> Any:
        return _Address(id(self._halay_store), int(self.storage_offset()) * self.element_size())

    def untyped_storage(self) -> Any:
        return _Storage(_Address(id(self._halay_store), 0), self._halay_store.count * self.element_size())

    def storage(self) -> Any:
        return self.untyped_storage()

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> NoReturn:
        _refuse_memory()


@dataclasses.dataclass(frozen=True, order=True)
class _Address:
    """Libraries compare addresses to find tied weights. It is no int, so that nothing can read from it."""

    store: int
    offset: int

    def __add__(self, step: int) -> "_Address":
        return _Address(self.store, self.offset + step)

    def __index__(self) -> NoReturn:
        _refuse_memory()


@dataclasses.dataclass(frozen=True)
class _Storage:
    _address: _Address
    _nbytes: int

    def data_ptr(self) -> _Address:
        return self._address

    def nbytes(self) -> int:
        return self._nbytes

    def __getattr__(self, name: str) -> NoReturn:
        _refuse_memory()


def _refuse_memory() -> NoReturn:
    raise RuntimeError(
        "--shard has spread this tensor over the ranks, so it has no memory that could be shared or handed to compiled "
        "code. Use PyTorch's own operations on it, or run with --auto if the model fits one device."
    )


def attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that the script or a library has set."""
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def wrap(store: Store, layout: Tensor) -> Spread:
    tensor = _compat.wrapper(Spread, layout, store.piece)
    tensor._halay_store = store
    return tensor


def spread(tensor: Tensor, label: int | None = None) -> Spread:
    """Keep this rank's piece of a tensor that every rank has."""
    layout = torch.empty_like(tensor, device="meta")
    return wrap(Store(own_part(flatten(tensor.detach(), layout)).clone(), tensor.numel(), label), layout)


def alias(tensor: Tensor, label: int | None = None) -> Spread:
    """`spread`, but the two share their memory for as long as the script holds the plain one."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    first, end = span(tensor)
    store = lodger_of(tensor.as_strided([end - first], [1], first), label)
    return wrap(store, torch.empty_strided(tensor.shape, tensor.stride(), device="meta"))


def whole(tensor: Spread) -> Tensor:
    """A plain copy, outside autograd. All ranks must call this."""
    return view_in(*tensor._halay_store.gather(*span(tensor)), tensor)


def span(tensor: Tensor) -> tuple[int, int]:
    """The first element of its store that the tensor shows, and the one after the last."""
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (first, first + reach + 1) if tensor.numel() else (0, 0)


def view_in(elements: Tensor, first: int, layout: Tensor) -> Tensor:
    return elements.as_strided(layout.shape, layout.stride(), layout.storage_offset() - first if layout.numel() else 0)


def flatten(tensor: Tensor, layout: Tensor) -> Tensor:
    """The elements of a plain tensor, broadcast to `layout`, in the order that they have in its memory."""
    order = sorted(range(layout.dim()), key=layout.stride, reverse=True)
    return tensor.expand(layout.shape).permute(order).reshape(-1)


def fills_store(tensor: Spread) -> bool:
    """Whether it shows each element of its store once, so that an operation on the pieces is one on the tensor."""
    if tensor._halay_is_expanded or tensor.numel() != tensor._halay_store.count or tensor.storage_offset():
        return False
    if isinstance(tensor._halay_store, Reinterpreted):
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


def is_aligned(tensor: Tensor, other: Tensor) -> bool:
    if tensor.shape != other.shape:
        return False
    steps = zip(tensor.shape, tensor.stride(), other.stride(), strict=True)
    return tensor.stride() == other.stride() or all(size == 1 or one == two for size, one, two in steps)
