"""Reads a checkpoint without holding it whole: a rank keeps only its pieces of the weights and the optimizer state."""

import functools
import os
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from halay._auto import effects
from halay._auto.lockstep import lockstep
from halay._auto.shard import _compat
from halay._auto.shard.parameters import is_worth_spreading
from halay._auto.shard.store import Store, own_part
from halay._auto.shard.tensor import Spread, spread, wrap

_Place = tuple[Any, Any, bool]  # A dict or list, the key of a tensor in it, and whether that is a model's state.


def install() -> None:
    # The threads of transformers' loader would convert all weights whole before the first is spread.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    load, load_state = torch.load, torch.optim.Optimizer.load_state_dict

    @functools.wraps(load)
    def load_pieces(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_simple = not args and kwargs.keys() <= {"weights_only"} and _names_a_device(map_location)
        if is_simple and lockstep.can_meet and isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            mapped = _load_mapped(functools.partial(load, effects.real_name(f), mmap=True, **kwargs), map_location)
            if mapped is not NotImplemented:
                return mapped
        return load(f, map_location, *args, **kwargs)

    @functools.wraps(load_state)
    def load_spread_state(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        load_state(optimizer, _with_spread_state(optimizer, state_dict))

    vars(torch)["load"] = vars(torch.serialization)["load"] = load_pieces
    torch.optim.Optimizer.load_state_dict = load_spread_state  # type: ignore[assignment, method-assign]


def _names_a_device(map_location: Any) -> bool:
    return map_location is None or (isinstance(map_location, str | torch.device) and str(map_location) != "meta")


def _load_mapped(load: Callable[..., Any], device: Any) -> Any:
    """Nothing may stay mapped, since the script may overwrite the file. So all tensors must be within reach."""
    devices: dict[int, Any] = {}

    def leave_mapped(storage: torch.UntypedStorage, saved_on: str) -> torch.UntypedStorage:
        devices[_compat.storage_key(storage)] = saved_on if device is None else device
        return storage

    try:
        with lockstep.apart():
            loaded = load(map_location=leave_mapped)
    except RuntimeError:  # Not every file system can map. Any other cause shows again in the ordinary load.
        return NotImplemented
    places = list(_places(loaded, False, set()))
    keys = [_compat.storage_key(holder[key].untyped_storage()) for holder, key, _ in places]
    wanted = [is_state and is_worth_spreading(holder[key]) for holder, key, is_state in places]
    if not any(wanted) or set(keys) != set(devices):
        return NotImplemented
    copies: dict[tuple[int, bool], Any] = {}  # One for each storage, so that tied weights stay tied.
    for (holder, key), storage, is_wanted in zip((place[:2] for place in places), keys, wanted, strict=True):
        tensor = holder[key]
        if (storage, is_wanted) not in copies:
            elements = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
            kept = (own_part(elements) if is_wanted else elements).to(devices[storage], copy=True)
            copies[storage, is_wanted] = Store(kept, len(elements)) if is_wanted else kept
        kept = copies[storage, is_wanted]
        copy = (
            wrap(kept, tensor) if is_wanted else kept.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        )
        holder[key] = copy.requires_grad_(tensor.requires_grad)
    return loaded


def _places(holder: Any, is_state: bool, seen: set[int]) -> Iterator[_Place]:
    """A data set in the same file must stay whole, so only what a `state_dict()` has made counts as state."""
    if not isinstance(holder, dict | list) or id(holder) in seen:
        return
    seen.add(id(holder))
    is_optimizers = isinstance(holder, dict) and {"state", "param_groups"} <= holder.keys()
    is_state = is_state or is_optimizers or _compat.is_state_dict(holder)
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if type(value) is Tensor and value.layout is torch.strided and not (value.is_quantized or vars(value)):
            yield holder, key, is_state
        else:
            yield from _places(value, is_state, seen)


def _with_spread_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Each tensor that has its parameter's shape is divided as that is, however it was loaded."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    parameters = dict(zip(numbers, (p for group in optimizer.param_groups for p in group["params"]), strict=False))

    def like(parameter: Tensor | None, value: Any) -> Any:
        if isinstance(parameter, Spread) and type(value) is Tensor and value.shape == parameter.shape:
            return spread(value)
        return value

    state = {
        number: {name: like(parameters.get(number), value) for name, value in own.items()} if type(own) is dict else own
        for number, own in saved["state"].items()
    }
    return {**saved, "state": state}
