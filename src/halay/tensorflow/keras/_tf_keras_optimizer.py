"""The hooks for tf_keras's optimizers, current and legacy.

Gradients are reduced where the optimizer first sees them: as it computes them, or else as it applies them.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import tensorflow as tf

from halay._keras import _compat
from halay._keras.distribution import Distributed, Distribution, Options, Sums, add_hooks, innermost, state_of
from halay._request import ReduceOp
from halay.tensorflow._gradients import GradientReducer, add_pass, divide, identity
from halay.tensorflow._provenance import Provenance

_Method = Callable[..., Any]


def hook(optimizer: Any, options: Options) -> None:
    _hook_loss_scalers()
    add_hooks(optimizer, _Hooks, options, **_hooked_methods(type(optimizer)))


class _State(Distribution):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.is_inside = False
        self._provenance = Provenance(cast(GradientReducer, self.reducer), options.passes)

    def after_computing(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        grads, is_due = self._reduce(optimizer, grads, variables)
        self._provenance.note(grads, variables, is_due)
        return grads

    def before_applying(self, optimizer: Any, pairs: list[Any]) -> tuple[list[Any], Any]:
        """The reduced pairs, and whether they are to be applied now if that depends on the pass."""
        return self._provenance.reduce_the_rest(pairs, functools.partial(self._reduce, optimizer))

    def _reduce(self, optimizer: Any, grads: Sequence[Any], variables: Sequence[Any]) -> tuple[list[Any], Any]:
        options = self.options

        def reduce(grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
            reduced: list[Any] = self.reducer.reduce(grads, variables)
            is_scaled = innermost(optimizer) is not optimizer
            return self._share_overflow(reduced) if is_scaled and self.local_variables else reduced

        if options.passes == 1:
            return reduce(grads, variables), None
        is_due, totals = self._accumulate(grads, variables)
        present = [index for index, grad in enumerate(grads) if grad is not None]
        divisor = options.passes if options.averages_passes else 1
        chosen = tf.cond(
            is_due,
            lambda: [divide(grad, divisor) for grad in reduce(totals, [variables[index] for index in present])],
            lambda: totals,
        )
        results = dict(zip(present, chosen, strict=True))
        return [results.get(index) for index in range(len(grads))], is_due

    def sums_for(self, variables: Sequence[Any]) -> Sums:
        key = tuple(map(identity, variables))
        if key not in self.sums:
            with tf.init_scope():
                make = self.options.backend.keras.backend.zeros  # Keras's session initialises these.
                held = [make(variable.shape, getattr(variable, "true_dtype", variable.dtype)) for variable in variables]
                self.sums[key] = Sums(make((), "int64"), held, list(variables))
        return self.sums[key]

    def _accumulate(self, grads: Sequence[Any], variables: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Whether this pass completes a step, and the sums so far of the gradients that are not None."""
        sums = self.sums_for(variables)
        is_due = tf.equal(sums.passes.assign_add(1) % self.options.passes, 0)
        totals = [add_pass(held, grad, is_due) for grad, held in zip(grads, sums.totals, strict=True)]
        return is_due, [total for total, grad in zip(totals, grads, strict=True) if grad is not None]

    def _share_overflow(self, grads: list[Any]) -> list[Any]:
        """An overflow in a local gradient must make every rank skip the step, so it spoils a gradient on each."""
        present = [index for index, grad in enumerate(grads) if grad is not None]
        values = [getattr(grads[index], "values", grads[index]) for index in present]
        zero = tf.add_n([tf.cast(tf.reduce_sum(value * 0), tf.float32) for value in values])
        (zero,) = self.options.reducer_for(ReduceOp.Sum).reduce([zero], [zero])
        grads[present[0]] = divide(grads[present[0]], tf.cast(1 + zero, values[0].dtype))
        return grads


class _Hooks(Distributed):
    _halay_state_type = _State


def _outermost(method: _Method, hooked: _Method) -> Any:
    """Run `hooked` instead of `method`, except in a call from another hooked method or for a plain optimizer."""

    def dispatch(self: Any, *arguments: Any, **keywords: Any) -> Any:
        state = state_of(innermost(self))
        if state is None or state.is_inside:
            return method(self, *arguments, **keywords)
        state.is_inside = True
        try:
            return hooked(state, self, functools.partial(method, self), *arguments, **keywords)
        finally:
            state.is_inside = False

    return tf.autograph.experimental.do_not_convert(dispatch)


def _compute(state: _State, optimizer: Any, method: _Method, *arguments: Any, **keywords: Any) -> list[Any]:
    pairs = list(method(*arguments, **keywords))
    variables = [variable for _, variable in pairs]
    grads = state.after_computing(optimizer, [grad for grad, _ in pairs], variables) if pairs else []
    return list(zip(grads, variables, strict=True))


def _get(state: _State, optimizer: Any, method: _Method, loss: Any, params: Any) -> list[Any]:
    return state.after_computing(optimizer, method(loss, params), tf.nest.flatten(params))


def _apply(
    state: _State, optimizer: Any, method: _Method, grads_and_vars: Iterable[Any], *arguments: Any, **keywords: Any
) -> Any:
    pairs, is_due = state.before_applying(optimizer, list(grads_and_vars))
    if is_due is None:
        return method(pairs, *arguments, **keywords)
    with tf.init_scope():
        iterations = optimizer.iterations

    def after(result: Any) -> Any:
        with tf.control_dependencies([] if result is None or tf.executing_eagerly() else [result]):
            return tf.identity(iterations)

    # `iterations` counts every pass, as in Horovod.
    return tf.cond(
        is_due, lambda: after(method(pairs, *arguments, **keywords)), lambda: after(iterations.assign_add(1))
    )


def _hooked_methods(kind: Any) -> dict[str, _Method]:
    legacy = _compat.LEGACY_COMPUTE_GRADIENTS
    hooks: dict[str, _Method] = {
        "compute_gradients": _compute,
        legacy: _compute,
        "get_gradients": _get,
        "apply_gradients": _apply,
    }
    methods = {name: _outermost(getattr(kind, name), hooked) for name, hooked in hooks.items() if hasattr(kind, name)}

    # Horovod's optimizers answer to both names.
    def by_old_name(self: Any, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None) -> Any:
        if grad_loss is not None:
            raise ValueError("Only the optimizers of keras.optimizers.legacy take grad_loss.")
        return self.compute_gradients(loss, var_list, tape)

    def by_new_name(self: Any, loss: Any, var_list: Any, tape: Any = None) -> Any:
        return getattr(self, legacy)(loss, var_list, tape=tape)

    methods.setdefault(legacy, by_old_name)
    methods.setdefault("compute_gradients", by_new_name)
    return methods


@functools.cache
def _hook_loss_scalers() -> None:
    """Reduce before a LossScaleOptimizer looks for overflows, so that all ranks decide alike.

    The classes themselves change, because compile() makes one around our optimizer without telling it. One around
    a plain optimizer behaves as before.
    """
    for kind in _compat.tf_keras_loss_scalers():
        for name, method in _hooked_methods(kind).items():
            if hasattr(kind, name):
                setattr(kind, name, method)
