"""Makes every rank start from the root's model and optimizer."""

import io
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from halay._api import calls
from halay._api.basics import rank
from halay._api.objects import broadcast_object
from halay._api.signatures import describe_tensors
from halay._request import Kind, Request, Signature
from halay._runtime.process_sets import engine_of, global_process_set
from halay.torch._distribution import parameter_names, unshard
from halay.torch._placeholders import add_placeholder, drop_before_step
from halay.torch._tensors import adapter
from halay.torch._wrappers import keeping_groups, saves_by_itself, state_of, with_inner


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, Tensor]] | Iterable[Tensor], root_rank: int
) -> None:
    """Overwrite tensors with the root's. Takes `state_dict()`, `named_parameters()` or `parameters()`."""
    with calls.Preparing(Kind.BROADCAST, "parameters", global_process_set):
        named = sorted(_named_tensors(params), key=lambda pair: pair[0])
    names = tuple(name for name, _ in named)
    tensors = [tensor for _, tensor in named]
    calls.broadcast(adapter, tensors, True, "parameters", root_rank, global_process_set, names).run()


def broadcast_optimizer_state(optimizer: Optimizer, root_rank: int, model: torch.nn.Module | None = None) -> None:
    """Replace the optimizer's state and hyperparameters with the root's, also in those that it wraps. No step is taken.

    If that state is empty, parameters without a gradient get one of zeros, as in Horovod. `model` tells which
    embeddings need theirs sparse.
    """
    family = with_inner(optimizer)
    parameters = list(dict.fromkeys(p for each in family for group in each.param_groups for p in group["params"]))
    names = {parameter: name for each in family for parameter, name in (parameter_names(each) or {}).items()}
    parameters.sort(key=lambda parameter: names.get(parameter, ""))
    _agree_on_layout(family, parameters, tuple(names.get(parameter, "") for parameter in parameters) if names else ())
    is_root = rank() == root_rank
    tensors: list[Tensor] = []
    outline = b""
    if is_root:
        with calls.Preparing(Kind.ALLGATHER, "optimizer state", global_process_set):
            outline = _dump_outline(list(map(_read, family)), parameters, tensors)
    outline = broadcast_object(outline, root_rank, "optimizer state")
    if not is_root:
        contents = _Outline(outline, parameters, tensors).load()
    calls.broadcast(adapter, tensors, True, "optimizer state", root_rank, global_process_set).run()
    if not is_root:
        _write(family, contents)
    if not any(map(state_of, family)):
        _add_zero_gradients(family, parameters, model)
        for each in family:
            if not names and with_inner(each) == [each]:
                each.register_step_pre_hook(drop_before_step)


class _Contents(NamedTuple):
    state: dict[Any, Any]
    groups: list[dict[str, Any]]
    # Only if the class has its own.
    state_dict: dict[str, Any] | None


def _read(optimizer: Optimizer) -> _Contents:
    unshard(optimizer)
    state_dict = optimizer.state_dict() if saves_by_itself(optimizer) else None
    return _Contents(dict(state_of(optimizer)), optimizer.param_groups, state_dict)


def _write(family: list[Optimizer], contents: list[_Contents]) -> None:
    with keeping_groups(family):
        for optimizer, root in zip(family, contents, strict=True):
            if root.state_dict is not None:
                optimizer.load_state_dict(root.state_dict)
    # load_state_dict alone would not do: it casts the state to the parameters' dtype, and the root's stays as it is.
    for optimizer, root in zip(family, contents, strict=True):
        unshard(optimizer, keeps_state=False)
        state = state_of(optimizer)
        state.clear()
        state.update(root.state)
        for group, root_group in zip(optimizer.param_groups, root.groups, strict=True):
            group.update({key: value for key, value in root_group.items() if key not in ("params", "param_names")})
            for parameter in group["params"]:
                lay_out_like(parameter, state.get(parameter, {}))


def _named_tensors(params: Mapping[str, Any] | Iterable[Any]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(params, Tensor | torch.nn.Module) or not isinstance(params, Iterable):
        raise ValueError(
            f"broadcast_parameters takes model.state_dict() or a list of tensors, not a {type(params).__name__}."
        )
    for index, entry in enumerate(params.items() if isinstance(params, Mapping) else params):
        name, tensor = entry if isinstance(entry, tuple) else (index, entry)
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f'"{name}" is a {type(tensor).__name__}, which cannot be overwritten in place. Leave it out, and '
                "send it with broadcast_object."
            )
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f'"{name}" belongs to a lazy module. Call the model once before broadcasting it.')
        yield str(name), tensor


def _agree_on_layout(family: list[Optimizer], parameters: list[Tensor], names: tuple[str, ...]) -> None:
    specs = describe_tensors(adapter, tuple((parameter.dtype, parameter.shape) for parameter in parameters))
    note = " around ".join(
        f"{type(each).__name__} with groups of {[len(group['params']) for group in each.param_groups]} parameters"
        for each in family
    )
    signature = Signature(Kind.AGREEMENT, specs, names=names, note=note)
    engine_of(global_process_set).run(Request(signature, "broadcast_optimizer_state()"))


def _dump_outline(value: object, parameters: list[Tensor], tensors: list[Tensor]) -> bytes:
    """Pickle `value` with references in place of its tensors, which are added to `tensors`."""
    import cloudpickle

    positions = {id(parameter): index for index, parameter in enumerate(parameters)}
    # Ranks use different GPUs, so a device is given as a parameter that lives on it.
    devices = {parameter.device: index for index, parameter in enumerate(parameters)}
    places: dict[int, int] = {}

    class Pickler(cloudpickle.CloudPickler):
        def persistent_id(self, item: object) -> object:
            if id(item) in positions:
                return positions[id(item)]
            if not isinstance(item, Tensor) or item.layout is not torch.strided:
                return None
            if places.setdefault(id(item), len(tensors)) == len(tensors):
                tensors.append(item)
            return places[id(item)], item.dtype, tuple(item.shape), devices.get(item.device)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


class _Outline(pickle.Unpickler):
    """Loads an outline, with empty tensors that are added to `tensors` to be filled."""

    def __init__(self, outline: bytes, parameters: list[Tensor], tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(outline))
        self._parameters = parameters
        self._tensors = tensors

    def persistent_load(self, reference: Any) -> Tensor:
        if isinstance(reference, int):
            return self._parameters[reference]
        place, dtype, shape, beside = reference
        if place == len(self._tensors):
            device = "cpu" if beside is None else self._parameters[beside].device
            self._tensors.append(torch.empty(shape, dtype=dtype, device=device))
        return self._tensors[int(place)]


def lay_out_like(parameter: Tensor, state: dict[str, Any]) -> None:
    """A fused step ignores strides, so state must lie in memory as this rank's parameter does."""
    if parameter.is_contiguous():
        return
    for key, value in state.items():
        if isinstance(value, Tensor) and value.layout is torch.strided and value.shape == parameter.shape:
            state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def _add_zero_gradients(family: list[Optimizer], parameters: list[Tensor], model: torch.nn.Module | None) -> None:
    embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    modules = () if model is None else model.modules()
    sparse = {module.weight for module in modules if isinstance(module, embeddings) and module.sparse}
    for each in family:
        if isinstance(each, torch.optim.SparseAdam):
            sparse.update(parameter for group in each.param_groups for parameter in group["params"])
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None:
            add_placeholder(parameter, parameter in sparse)
