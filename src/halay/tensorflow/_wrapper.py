"""What the distributed forms of tf.compat.v1.train's optimizers share."""

from typing import Any

import tensorflow as tf

from halay.tensorflow._gradients import GradientReducer

v1 = tf.compat.v1
# The graph collections in which an elastic state finds the progress within a step. What is equal on all ranks, such as
# the counter of passes, is in the first. The gradients that each has added up so far are in the second.
PASSES, SUMS = "halay_passes", "halay_sums"


class Wrapper(tf.compat.v1.train.Optimizer):
    def __init__(self, optimizer: Any, name: str, use_locking: bool, reducer: GradientReducer, passes: int) -> None:
        super().__init__(use_locking, name)
        self._optimizer = optimizer
        self._reducer = reducer
        self._passes = passes

    def register_local_var(self, var: Any) -> None:
        """Leave this variable's gradient unreduced."""
        self._reducer.keep_local(var)

    def get_slot(self, var: Any, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


def local_variable(shape: Any, dtype: Any, *collections: str) -> Any:
    """Local ones are neither saved nor broadcast."""
    with tf.init_scope():
        keys = [v1.GraphKeys.LOCAL_VARIABLES, *collections]
        zeros = tf.zeros(shape, dtype)
        # By keyword: v1.Variable drops collections that are given by position.
        return v1.Variable(zeros, trainable=False, collections=keys, name="accumulated", use_resource=True)


def count_pass(passes: int) -> Any:
    """1 in a step's first pass, and so on, but 0 in its last."""
    return local_variable([], tf.int64, PASSES).assign_add(1) % passes
