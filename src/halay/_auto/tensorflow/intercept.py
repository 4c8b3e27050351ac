"""Hands to the current pass what depends on the batch as a whole: random numbers, moments and assignments."""

import functools
from typing import Any

import tensorflow as tf

from halay._auto.patching import wrap
from halay._auto.tensorflow import _compat
from halay._auto.tensorflow.state import Unsplittable, state


def install() -> None:
    for slot in _compat.STATEFUL_DRAWS:
        wrap(slot, functools.partial(_draw, slot[1]))
    for slot in _compat.STATELESS_DRAWS:
        wrap(slot, _as_under_xla)
        wrap(slot, functools.partial(_draw, slot[1]))
    wrap(_compat.KEY_OF_SEED, _as_under_xla)
    for slot in _compat.ASSIGNMENTS:
        wrap(slot, _assign)
    for slot in _compat.SCATTERS:
        wrap(slot, functools.partial(_refuse_in_check, "it updates a part of a variable"))
    wrap(_compat.GENERATOR_STEP, functools.partial(_refuse_in_check, "it draws from a tf.random.Generator"))
    wrap(_compat.PRINT, functools.partial(_refuse_in_check, "it calls tf.print"))
    wrap(_compat.FUSED_BATCH_NORM, _fused_batch_norm)
    wrap((tf.nn, "moments"), _moments)


def of_whole_batch(mean: Any, variance: Any, weight: Any) -> tuple[Any, Any]:
    """Moments over `weight` values of this pass's rows, widened to the batch."""
    return (mean, variance) if state.current is None else state.current.moments(mean, variance, weight)[:2]


def _draw(kind: str, original: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
    if state.current is None:
        return original(shape, *args, **kwargs)
    if state.inlined and state.current.is_dry and not kind.startswith("stateless"):
        # An op's seed is its place in its graph, which inlining changes.
        raise Unsplittable("it calls tf.random in a tf.function of its own")
    return state.current.draw(kind, shape, lambda whole: original(whole, *args, **kwargs))


def _as_under_xla(original: Any, *args: Any, **kwargs: Any) -> Any:
    """XLA makes other numbers of a seed than TensorFlow's kernels do. So that much of a function stays compiled."""
    if not state.stands_for_xla or tf.executing_eagerly():
        return original(*args, **kwargs)
    compiled = tf.function(lambda: original(*args, **kwargs), jit_compile=True, autograph=False)
    with state.having(current=None), state.plain():
        return compiled()


def _assign(original: Any, resource: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    current: Any = state.current
    if current is None or not current.is_dry:
        return original(resource, value, *args, **kwargs)
    current.assigned.append(value)
    return None if tf.executing_eagerly() else tf.no_op()


def _refuse_in_check(reason: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    if state.current is not None and state.current.is_dry:
        raise Unsplittable(reason)
    return original(*args, **kwargs)


def _moments(original: Any, x: Any, axes: Any, *args: Any, **kwargs: Any) -> Any:
    mean, variance = original(x, axes, *args, **kwargs)
    known = None if state.current is None else tf.get_static_value(tf.convert_to_tensor(axes))
    if known is None or 0 not in known.reshape(-1):
        return mean, variance
    return of_whole_batch(mean, variance, tf.size(x, tf.int64) // tf.size(mean, tf.int64))


def _fused_batch_norm(original: Any, x: Any, scale: Any, offset: Any, mean: Any, variance: Any, **options: Any) -> Any:
    if state.current is None or not options["is_training"]:
        return original(x, scale, offset, mean, variance, **options)
    wide = tf.cast(x, tf.float32)
    channels = 1 if options["data_format"].startswith("NC") else wide.shape.rank - 1
    axes = [axis for axis in range(wide.shape.rank) if axis != channels]
    own_mean = tf.reduce_mean(wide, axes, keepdims=True)
    own_variance = tf.reduce_mean(tf.math.squared_difference(wide, own_mean), axes, keepdims=True)
    weight = tf.size(x, tf.int64) // tf.size(own_mean, tf.int64)
    new_mean, new_variance, weight = state.current.moments(own_mean, own_variance, weight)
    offset, scale = (tf.reshape(each, tf.shape(new_mean)) for each in (offset, scale))
    y = tf.nn.batch_normalization(wide, new_mean, new_variance, offset, scale, options["epsilon"])
    # The op applies Bessel's correction to the variance that it returns.
    new_variance *= tf.cast(weight / tf.maximum(weight - 1, 1), tf.float32)
    running = [tf.reshape(tf.stop_gradient(each), [-1]) for each in (new_mean, new_variance)]
    if (factor := options.get("exponential_avg_factor")) not in (None, 1.0):
        running = [(1 - factor) * old + factor * new for old, new in zip((mean, variance), running, strict=True)]
    return tf.cast(y, x.dtype), *running, None, None, None
