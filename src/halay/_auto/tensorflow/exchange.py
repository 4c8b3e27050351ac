"""Collectives that a tape can differentiate, and that do nothing in a run where their call is not split.

Outside split calls, rank 0 holds the true gradient of each value and the others hold zeros. Inside, each rank holds the
gradient of its rows. So a sum over the ranks gives any gradient, a term that bypasses the model counts once, and only
rank 0's loss matters.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import halay.tensorflow as hvd
from halay._auto.lockstep import lockstep
from halay._auto.tensorflow import _compat
from halay._auto.tensorflow.meetings import Site, in_order
from halay._auto.tensorflow.state import state


class Exchange:
    def __init__(self, is_split: Any, sites: Sequence[Site]) -> None:
        """`is_split` is True for an eager call, and a tensor in a graph."""
        self.is_split, self._sites = is_split, sites

    def sum(self, tensors: Sequence[Any]) -> list[Any]:
        totals = self._communicate(lambda each: hvd.grouped_allreduce(each, op=hvd.Sum), tensors)
        totals = [_shaped(total, tensor.shape) for total, tensor in zip(totals, tensors, strict=True)]
        _compat.record_gradient(totals, tensors, lambda *grads: self.sum(_dense(grads)) if self.goes_on() else grads)
        return totals

    def gather(self, tensor: Any, start: Any, rows: int | None = None) -> Any:
        whole = self.gather_unrecorded(tensor, rows)
        _compat.record_gradient([whole], [tensor], lambda grad: [self.scatter(grad, start, tensor)])
        return whole

    def gather_unrecorded(self, tensor: Any, rows: int | None) -> Any:
        (whole,) = self._communicate(hvd.grouped_allgather, [tensor])
        if self.is_split is True or tensor.shape.rank is None:
            return whole
        return _shaped(whole, [rows, *tensor.shape[1:]])

    def scatter(self, grad: Any, start: Any, own: Any) -> Any:
        """The gradient of a gather."""
        if not self.goes_on():
            return grad
        (total,) = self.sum(_dense([grad]))
        return _shaped(total[start : start + tf.shape(own)[0]], own.shape)

    def enter(self, tensor: Any) -> Any:
        """The same value, whose gradient comes back whole to rank 0. The code before the call may need all of it."""
        with _compat.unrecorded():
            same = tf.identity(tensor)

        def backward(grad: Any) -> list[Any]:
            return [self.only_leader(self.sum(_dense([grad]))[0]) if self.goes_on() else grad]

        _compat.record_gradient([same], [tensor], backward)
        return same

    def only_leader(self, tensor: Any) -> Any:
        return tensor if lockstep.is_leader else tensor * tf.cast(tf.logical_not(self.is_split), tensor.dtype)

    def goes_on(self) -> bool:
        """In a backward pass: whether it is one in which the ranks exchange."""
        if state.is_reducing or state.current is not None:
            return True
        if self.is_split is True:
            raise RuntimeError(
                f"The ranks have parted between two derivatives of {self._sites[0].name}, and rank 0 cannot finish "
                "the second alone. Run this script without --auto."
            )
        for site in self._sites:
            site.refuse("the script takes its Jacobian")
        return False

    def _communicate(self, collective: Callable[[list[Any]], list[Any]], tensors: Sequence[Any]) -> list[Any]:
        with _compat.unrecorded():
            if self.is_split is True:
                return collective(list(tensors))

            branches = (lambda: collective(list(tensors)), lambda: [tf.identity(tensor) for tensor in tensors])
            return list(in_order(lambda: tf.cond(self.is_split, *branches)))


def _dense(grads: Sequence[Any]) -> list[Any]:
    return [tf.convert_to_tensor(grad) for grad in grads]


def _shaped(tensor: Any, shape: Any) -> Any:
    tensor.set_shape(shape)
    return tensor
