"""A Keras 3 model on some rows of a batch, on JAX or PyTorch, as a pure function of its variables."""

import abc
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops, tree

from halay._auto.keras import _compat
from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.rows import Share, own_share
from halay._request import divide_rows

# From trainable values, other values and inputs to outputs, the other values afterwards, and losses.
Forward = Callable[[Sequence[Any], Sequence[Any], Any], tuple[Any, list[Any], list[Any]]]

flavour = _compat.Keras3(keras)
_local = threading.local()


class Backend(abc.ABC):
    @abc.abstractmethod
    def sum(self, tensor: Any) -> Any:
        """Over the ranks. Its gradient is summed too."""

    @abc.abstractmethod
    def stack(self, tensor: Any) -> Any:
        """The ranks' tensors of one shape, joined by rows."""

    @abc.abstractmethod
    def with_summed_gradients(self, tensors: Sequence[Any]) -> list[Any]:
        """The same values."""

    @abc.abstractmethod
    def try_out(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call it for a check, without gradients."""

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """That which is not in the model's variables."""
        yield

    def ones_like(self, tensor: Any, rows: int) -> Any:
        return ops.ones((rows, *tensor.shape[1:]), tensor.dtype)


class Pass:
    """`widen` turns a mean, a variance and the number of values behind them into the whole batch's two."""

    def __init__(self, backend: Backend, share: Share, widen: Callable[[Any, Any, Any], Any]) -> None:
        self.backend, self.share, self.widen = backend, share, widen
        self.multiplications = 0

    def run(self, forward: Forward, trainable: Sequence[Any], others: Sequence[Any], x: Any) -> Any:
        _local.current = self
        try:
            return forward(trainable, others, tree.map_structure(self.share.take, x))
        finally:
            _local.current = None

    def is_by_rows(self, shape: Sequence[Any]) -> bool:
        """The check finds out if this is a coincidence."""
        return self.share.own != self.share.rows and len(shape) > 0 and shape[0] == self.share.own


def install() -> None:
    for name in ("normal", "uniform", "randint", "truncated_normal"):
        wrap((flavour.random, name), _draw)
    wrap((flavour.random, "dropout"), _dropout)
    wrap(flavour.moments_slot, _moments)
    wrap(flavour.call_slot, _count_work)


def run_split(backend: Backend, forward: Forward, are_means: Sequence[bool], *arguments: Any) -> Any:
    """What `forward(*arguments)` gives. Every rank has the same loss, so a gather's gradient is its own rows."""
    trainable, others, x = arguments
    share = own_share(count_rows(x))
    own_pass = Pass(backend, share, functools.partial(_pooled, backend))
    outputs, others, losses = own_pass.run(forward, backend.with_summed_gradients(trainable), others, x)
    losses = [loss * (share.fraction if is_mean else 1) for loss, is_mean in zip(losses, are_means, strict=True)]
    losses = [loss + ops.stop_gradient(backend.sum(ops.stop_gradient(loss)) - loss) for loss in losses]
    return tree.map_structure(functools.partial(_gather, backend, share), outputs), others, losses


def count_rows(x: Any) -> int:
    """Zero, unless all inputs are dense and equally long."""
    leaves = [leaf for leaf in tree.flatten(x) if leaf is not None]
    if not all(ops.is_tensor(leaf) or type(leaf).__name__ == "ndarray" for leaf in leaves):
        return 0
    if any(getattr(leaf, "is_sparse", False) or hasattr(leaf, "todense") for leaf in leaves):
        return 0
    lengths = {leaf.shape[0] if leaf.shape else 0 for leaf in leaves}
    return int(lengths.pop()) if len(lengths) == 1 else 0


def _gather(backend: Backend, share: Share, own: Any) -> Any:
    if own is None:
        return None
    # Under XLA all ranks must give the same number of rows.
    counts = divide_rows(share.rows, lockstep.size)
    stacked = backend.stack(ops.stop_gradient(ops.concatenate([own, own[: counts[0] - share.own]])))
    parts = [stacked[rank * counts[0] :][:count] for rank, count in enumerate(counts)]
    parts[lockstep.rank] = own
    whole = ops.concatenate(parts)
    if (mask := flavour.mask_of(own)) is not None:
        flavour.set_mask(whole, _gather(backend, share, mask))
    return whole


def _pooled(backend: Backend, mean: Any, variance: Any, weight: Any) -> tuple[Any, Any]:
    """Two exchanges, since JAX has no float64 in which the mean's square could cancel."""
    total, weights = ops.unstack(backend.sum(ops.stack([mean * weight, ops.ones_like(mean) * weight])))
    weights = ops.maximum(weights, 1)
    common = total / weights
    return common, backend.sum((variance + (mean - common) ** 2) * weight) / weights


def _current() -> Pass | None:
    return getattr(_local, "current", None)


def _outside(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A back end may build one kind of draw on another."""
    current, _local.current = _current(), None
    try:
        return function(*args, **kwargs)
    finally:
        _local.current = current


def _draw(original: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
    current = _current()
    if current is None or not current.is_by_rows(shape):
        return _outside(original, shape, *args, **kwargs)
    return current.share.take(_outside(original, (current.share.rows, *shape[1:]), *args, **kwargs))


def _dropout(original: Any, inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Any:
    current = _current()
    if current is None or not current.is_by_rows(inputs.shape):
        return original(inputs, rate, noise_shape, seed)
    if noise_shape is not None and current.is_by_rows(noise_shape):
        noise_shape = (current.share.rows, *noise_shape[1:])
    return inputs * current.share.take(
        original(current.backend.ones_like(inputs, current.share.rows), rate, noise_shape, seed)
    )


def _moments(original: Any, layer: Any, inputs: Any, mask: Any) -> Any:
    mean, variance = original(layer, inputs, mask)
    if (current := _current()) is None:
        return mean, variance
    weight = ops.ones(inputs.shape[:1]) if mask is None else ops.broadcast_to(mask, inputs.shape[:-1])
    return current.widen(mean, variance, ops.sum(ops.cast(weight, mean.dtype)))


def _count_work(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    outputs = original(layer, *args, **kwargs)
    if (current := _current()) and isinstance(layer, keras.Layer) and args:
        owner = getattr(layer, "cell", layer)
        # A recurrent layer multiplies once for each step of its input, and any other for each place of its output.
        places = getattr(tree.flatten(outputs if owner is layer else args)[0], "shape", ())[:-1]
        for name in ("kernel", "recurrent_kernel"):
            current.multiplications += math.prod(places) * math.prod(getattr(getattr(owner, name, None), "shape", (0,)))
    return outputs
