"""Makes every rank start from the root's model and optimizer."""

import io
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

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
    """Replace the optimizer's state and hyperparameters with the root's. No step is taken.

    If that state is empty, parameters without a gradient get one of zeros, as in Horovod. `model` tells which
    embeddings need theirs sparse.
    """
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    names = parameter_names(optimizer)
    if names is not None:
        parameters.sort(key=names.__getitem__)
    _agree_on_layout(optimizer, parameters, () if names is None else tuple(map(names.__getitem__, parameters)))
    is_root = rank() == root_rank
    tensors: list[Tensor] = []
    outline = b""
    if is_root:
        with calls.Preparing(Kind.ALLGATHER, "optimizer state", global_process_set):
            unshard(optimizer)
            outline = _dump_outline((dict(optimizer.state), groups), parameters, tensors)
    outline = broadcast_object(outline, root_rank, "optimizer state")
    if not is_root:
        state, root_groups = _Outline(outline, parameters, tensors).load()
    calls.broadcast(adapter, tensors, True, "optimizer state", root_rank, global_process_set).run()
    if not is_root:
        # Not load_state_dict: it casts the state to the parameters' dtype, and the root's would stay as it is.
        unshard(optimizer, keeps_state=False)
        optimizer.state.clear()
        optimizer.state.update(state)
        for parameter in parameters:
            lay_out_like(parameter, state.get(parameter, {}))
        for group, root_group in zip(groups, root_groups, strict=True):
            group.update({key: value for key, value in root_group.items() if key not in ("params", "param_names")})
    if not optimizer.state:
        _add_zero_gradients(optimizer, parameters, model)
        if names is None:
            optimizer.register_step_pre_hook(drop_before_step)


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


def _agree_on_layout(optimizer: Optimizer, parameters: list[Tensor], names: tuple[str, ...]) -> None:
    specs = describe_tensors(adapter, tuple((parameter.dtype, parameter.shape) for parameter in parameters))
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    note = f"{type(optimizer).__name__} with groups of {sizes} parameters"
    signature = Signature(Kind.AGREEMENT, specs, names=names, note=note)
    engine_of(global_process_set).run(Request(signature, "broadcast_optimizer_state()"))


def _dump_outline(value: object, parameters: list[Tensor], tensors: list[Tensor]) -> bytes:
    """Pickle `value` with references in place of its tensors, which are added to `tensors`."""
    import cloudpickle

    positions = {id(parameter): index for index, parameter in enumerate(parameters)}
    # Ranks use different GPUs, so a device is given as a parameter that lives on it.
    devices = {parameter.device: index for index, parameter in enumerate(parameters)}

    class Pickler(cloudpickle.CloudPickler):
        def persistent_id(self, item: object) -> object:
            if id(item) in positions:
                return positions[id(item)]
            if not isinstance(item, Tensor) or item.layout is not torch.strided:
                return None
            tensors.append(item)
            return item.dtype, tuple(item.shape), devices.get(item.device)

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
        dtype, shape, beside = reference
        device = "cpu" if beside is None else self._parameters[beside].device
        self._tensors.append(torch.empty(shape, dtype=dtype, device=device))
        return self._tensors[-1]


def lay_out_like(parameter: Tensor, state: dict[str, Any]) -> None:
    """A fused step ignores strides, so state must lie in memory as this rank's parameter does."""
    if parameter.is_contiguous():
        return
    for key, value in state.items():
        if isinstance(value, Tensor) and value.layout is torch.strided and value.shape == parameter.shape:
            state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def _add_zero_gradients(optimizer: Optimizer, parameters: list[Tensor], model: torch.nn.Module | None) -> None:
    embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    modules = () if model is None else model.modules()
    sparse = {module.weight for module in modules if isinstance(module, embeddings) and module.sparse}
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None:
            add_placeholder(parameter, parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam))
