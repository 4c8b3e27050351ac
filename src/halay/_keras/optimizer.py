"""The hooks for Keras 3's optimizers. Every update passes through `apply`, which clips after we have reduced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from halay._keras import _compat
from halay._keras.distribution import Distributed, Distribution, Options, add_hooks, state_of
from halay._request import ReduceOp


def hook(optimizer: Any, options: Options) -> None:
    if any(map(state_of, parts_of(optimizer))):
        raise ValueError(
            "This optimizer holds a DistributedOptimizer, so its gradients would be reduced twice. "
            "Wrap only the outer one."
        )
    if options.passes > 1:
        _accumulate(optimizer, options.passes)
    _share_overflows(options.backend.keras.optimizers.LossScaleOptimizer)
    base, untraced = type(optimizer), options.backend.untraced
    methods = {name: untraced(_reaching_apply(getattr(base, name))) for name in ("apply_gradients", "stateless_apply")}
    add_hooks(optimizer, _Hooks, options, apply=untraced(_reducing(base.apply)), **methods)


def parts_of(optimizer: Any) -> list[Any]:
    """The optimizers inside a MultiOptimizer."""
    return list(getattr(optimizer, "optimizers", ()))


class _State(Distribution):
    calls = 0

    def reduce(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        results = list(grads)
        # Float8 layers pass their new ranges as gradients.
        ranges = [i for i, variable in enumerate(variables) if getattr(variable, "overwrite_with_gradient", False)]
        true = sorted(set(range(len(variables))) - set(ranges))
        accumulates = optimizer.gradient_accumulation_steps
        for indices, reduce in (
            (true, functools.partial(self._reduce_if_due, optimizer) if accumulates else self.reducer.reduce),
            (ranges, lambda *arguments: self.options.reducer_for(ReduceOp.Max).reduce(*arguments)),
        ):
            if indices:
                reduced = reduce([grads[i] for i in indices], [variables[i] for i in indices])
                for index, grad in zip(indices, reduced, strict=True):
                    results[index] = grad
        return results

    def _reduce_if_due(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        """Keras accumulates this rank's passes. On the last, its sum moves into the gradient and is reduced."""
        options, backend = self.options, self.options.backend
        ops, steps = backend.keras.ops, optimizer.gradient_accumulation_steps
        if not optimizer.built:
            optimizer.build(variables)
        is_due = ops.equal((_compat.passes_made(optimizer) + 1) % steps, 0)
        held = _compat.accumulators(optimizer, variables)
        grads = [None if grad is None else backend.tensor(grad) for grad in grads]
        # Keras accumulates after it has divided by this scale, and later divides the sum by `steps`.
        scale = optimizer.loss_scale_factor or 1
        factor = steps if options.passes > 1 and not options.averages_passes else 1

        def total(grad: Any, accumulator: Any) -> Any:
            earlier = backend.leftover(accumulator) if grad is None else accumulator.value
            return None if earlier is None else earlier * scale + (0 if grad is None else grad)

        def present(values: list[Any]) -> dict[int, Any]:
            return {index: value for index, value in enumerate(values) if value is not None}

        def reduce() -> dict[int, Any]:
            reduced = self.reducer.reduce(list(map(total, grads, held)), variables)
            return {index: grad * factor for index, grad in present(reduced).items()}

        results = ops.cond(is_due, reduce, lambda: present(grads))
        for accumulator in held:
            accumulator.assign(ops.where(is_due, ops.zeros_like(accumulator.value), accumulator.value))
        return [results.get(index) for index in range(len(grads))]


class _Hooks(Distributed):
    _halay_state_type = _State


def _reducing(apply: Callable[..., Any]) -> Callable[..., Any]:
    def reduce_and_apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        state, grads = state_of(self), list(grads)
        state.calls += 1
        if trainable_variables is None:
            variables = _compat.built_for(self)
        else:
            variables = trainable_variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"apply() got {len(grads)} gradients for {len(variables)} variables. "
                "Pass the variables too, with a gradient or None for each."
            )
        return apply(self, state.reduce(self, grads, variables), trainable_variables)

    return reduce_and_apply


def _reaching_apply(method: Callable[..., Any]) -> Callable[..., Any]:
    def checked(self: Any, *arguments: Any, **keywords: Any) -> Any:
        state = state_of(self)
        before = state.calls
        result = method(self, *arguments, **keywords)
        if state.calls == before:
            raise TypeError(
                f"{type(self).__name__}.{method.__name__}() does not call self.apply(), so its gradients cannot be "
                "reduced. Move its update into update_step() or apply()."
            )
        return result

    return checked


def _accumulate(optimizer: Any, passes: int) -> None:
    """Keras's own accumulators are the only state that JAX's trainer carries and that plain Keras can load."""
    steps = optimizer.gradient_accumulation_steps
    if steps == passes:
        return
    if steps:
        raise ValueError(f"backward_passes_per_step is {passes}, but gradient_accumulation_steps is {steps}. Drop one.")
    if hasattr(optimizer, "optimizers"):
        raise ValueError(
            "A MultiOptimizer cannot take backward_passes_per_step. Wrap each of its optimizers instead of it."
        )
    if optimizer.built:
        raise ValueError("backward_passes_per_step needs an optimizer that is not built yet. Wrap a new one.")
    optimizer.gradient_accumulation_steps = passes


@functools.cache
def _share_overflows(scaler_type: Any) -> None:
    """Make all ranks skip a step if one overflows.

    The class itself changes, because compile() makes a LossScaleOptimizer around ours without telling it. One
    around a plain optimizer behaves as before.
    """
    check_finite = scaler_type.check_finite

    def check_all_finite(self: Any, grads: Any) -> Any:
        is_finite = check_finite(self, grads)
        states = filter(None, map(state_of, [self.inner_optimizer, *parts_of(self.inner_optimizer)]))
        for options in {id(state.options.reduction.process_set): state.options for state in states}.values():
            ops = options.backend.keras.ops
            flag = ops.cast(is_finite, "float32")
            reduce = options.backend.untraced(options.reducer_for(ReduceOp.Min).reduce)
            is_finite = ops.greater(reduce([flag], [flag])[0], 0)
        return is_finite

    scaler_type.check_finite = check_all_finite
