"""Keras 3 on JAX. A step is compiled twice, split and whole, and the ranks choose one for each batch."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

import halay.jax as hvd
from halay._auto.keras import passes, steps
from halay._auto.keras.steps import Plan, Steps
from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._config import Mode

# While a split step is traced: its model and plan.
_tracing = threading.local()


@jax.custom_vjp
def _with_summed_gradients(tensors: list[Any]) -> list[Any]:
    return tensors


_with_summed_gradients.defvjp(lambda tensors: (tensors, None), lambda _, grads: (hvd.allreduce(grads, op=hvd.Sum),))


class _Jax(passes.Backend):
    def sum(self, tensor: Any) -> Any:
        return hvd.allreduce(tensor, op=hvd.Sum)

    def stack(self, tensor: Any) -> Any:
        return hvd.allgather(tensor)

    def with_summed_gradients(self, tensors: Sequence[Any]) -> list[Any]:
        return list(_with_summed_gradients(list(tensors))) if tensors else []

    def try_out(self, function: Callable[..., Any], *args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.jit(function)(*args)


def install(keras: Any, mode: Mode) -> None:
    steps.install(mode)
    wrap(passes.flavour.jax_step_slot, functools.partial(_make_function, keras))
    wrap((keras.Model, "stateless_call"), _stateless_call)


def _obstacle(keras: Any, model: Any, step_name: str) -> str:
    for name in (step_name, "compute_loss_and_updates"):
        if getattr(type(model), name, None) is not getattr(keras.Model, name, None) or name in vars(model):
            return f"it has a {name} of its own, on the JAX back end"
    if model.steps_per_execution > 1:
        return "it has a steps_per_execution above 1, on the JAX back end"
    if not model.jit_compile or model.run_eagerly:
        return "it is not compiled, on the JAX back end"
    return "it has a keras.distribution" if keras.distribution.distribution() else ""


def _make_function(keras: Any, original: Any, model: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
    whole, step_name = original(model, step, *args, **kwargs), getattr(step, "__name__", "")
    if reason := _obstacle(keras, model, step_name):
        ledger.note_unsplit(steps.name_of(model), reason)
        return whole
    is_training = step_name == "train_step"
    own_steps = Steps(_Jax(), model, is_training)
    # A function of its own, since JAX would find the other's traces.
    split = original(model, lambda state, data: step(state, data), *args, **kwargs)
    options = {"training": is_training} if passes.flavour.takes_training(model) else {}
    forward = functools.partial(model.stateless_call, return_losses=True, **options)
    compiled: set[int] = set()

    def run(state: Any, iterator: Any) -> Any:
        if not lockstep.can_meet:
            return whole(state, iterator)
        batch = next(iterator)
        x, *rest = keras.utils.unpack_x_y_sample_weight(batch)
        if (plan := own_steps.decide(forward, state[0], state[1], x, rest)) is None:
            return whole(state, iter([batch]))
        # Compiling, which each rank does in full, is in the first step's time.
        gain = plan.gain if id(plan) in compiled else 1
        compiled.add(id(plan))
        _tracing.step = (model, plan)
        try:
            # JAX returns early, and the next meeting must not overtake this step's collectives.
            with lockstep.apart(), ledger.sharing(gain), hvd.synchronized():
                return jax.block_until_ready(split(state, iter([batch])))
        finally:
            _tracing.step = None

    return run


def _stateless_call(original: Any, model: Any, /, *args: Any, return_losses: bool = False, **kwargs: Any) -> Any:
    step: tuple[Any, Plan] | None = getattr(_tracing, "step", None)
    if step is None or step[0] is not model:
        return original(model, *args, return_losses=return_losses, **kwargs)
    _tracing.step = None
    forward = functools.partial(original, model, return_losses=True, **kwargs)
    results = passes.run_split(_Jax(), forward, step[1].are_means, *args)
    return results if return_losses else results[:2]
