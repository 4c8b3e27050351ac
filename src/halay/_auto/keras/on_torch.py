"""Keras 3 on PyTorch. The model's call in a step runs as a pure function, whose updates are then applied."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch

import halay.torch as hvd
from halay._auto.keras import passes, steps
from halay._auto.keras.steps import Steps
from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.torch import axes
from halay._config import Mode
from halay._keras._compat import layers_of

# While a step has not called its model yet: the model, the step's name, its batch, and what ends with it.
_pending = threading.local()
_steps: weakref.WeakKeyDictionary[Any, dict[str, Steps]] = weakref.WeakKeyDictionary()


class _SummedGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.set_materialize_grads(False)
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Any, ...]:
        """A weight that no rank has used keeps its None."""
        present = [grad.contiguous() for grad in grads if grad is not None]
        totals = iter(hvd.grouped_allreduce(present, op=hvd.Sum) if present else ())
        return tuple(None if grad is None else next(totals) for grad in grads)


class _Torch(passes.Backend):
    def sum(self, tensor: Any) -> Any:
        return hvd.allreduce(tensor, op=hvd.Sum)

    def stack(self, tensor: Any) -> Any:
        return hvd.allgather(tensor)

    def with_summed_gradients(self, tensors: Sequence[Any]) -> list[Any]:
        return list(_SummedGradients.apply(*tensors)) if tensors else []

    def try_out(self, function: Callable[..., Any], *args: Any) -> Any:
        with torch.no_grad():
            return function(*args)

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield

    def ones_like(self, tensor: Any, rows: int) -> Any:
        """Dropout fills its mask in the order of memory."""
        return axes.allocate(tensor, (rows, *tensor.shape[1:]), axes.layout_of(tensor)).fill_(1)


def install(_: Any, mode: Mode) -> None:
    steps.install(mode)
    for name in ("train_step", "test_step", "predict_step"):
        wrap((keras.Model, name), functools.partial(_step, name))
    wrap(passes.flavour.call_slot, _call)


def _step(name: str, original: Any, model: Any, data: Any) -> Any:
    if torch.compiler.is_compiling() or not lockstep.can_meet:
        return original(model, data)
    if model.jit_compile:
        ledger.note_unsplit(steps.name_of(model), "it is compiled, on the torch back end")
        return original(model, data)
    try:
        with contextlib.ExitStack() as rest_of_step:
            _pending.step = (model, name, data, rest_of_step)
            return original(model, data)
    finally:
        _pending.step = None


def _call(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    step = getattr(_pending, "step", None)
    if step is None or step[0] is not layer or len(args) != 1 or passes.flavour.is_symbolic(keras.tree.flatten(args)):
        return original(layer, *args, **kwargs)
    _, name, data, rest_of_step = step
    _pending.step = None
    if not all(each.built for each in layers_of(layer)) and layer not in _steps:
        _steps[layer] = {}  # A layer that is unbuilt after this call is unused.
        return original(layer, *args, **kwargs)
    variables = layer.trainable_variables, layer.non_trainable_variables
    surroundings = passes.flavour.surroundings()

    def forward(trainable: Sequence[Any], others: Sequence[Any], x: Any) -> tuple[Any, list[Any], list[Any]]:
        mapping = list(zip([*variables[0], *variables[1]], [*trainable, *others], strict=True))
        with surroundings(), keras.StatelessScope(mapping, collect_losses=True) as scope:
            outputs = original(layer, x, **kwargs)
        return outputs, [scope.get_current_value(variable) for variable in variables[1]], list(scope.losses)

    own_steps = _steps.setdefault(layer, {}).setdefault(name, Steps(_Torch(), layer, name == "train_step"))
    trainable, others = ([variable.value for variable in each] for each in variables)
    rest = keras.utils.unpack_x_y_sample_weight(data)[1:], torch.get_rng_state()
    if (plan := own_steps.decide(forward, trainable, others, args[0], rest)) is None:
        return original(layer, *args, **kwargs)
    rest_of_step.enter_context(lockstep.apart())
    rest_of_step.enter_context(ledger.sharing(plan.gain))
    outputs, updated, losses = passes.run_split(_Torch(), forward, plan.are_means, trainable, others, args[0])
    for variable, before, after in zip(variables[1], others, updated, strict=True):
        if after is not before:
            variable.assign(after.detach())
    keras.Layer.add_loss(layer, losses)  # A functional model has no add_loss of its own.
    return outputs
