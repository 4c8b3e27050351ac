"""Makes every rank start from the root's variables."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from halay._runtime.process_sets import ProcessSet, global_process_set
from halay.tensorflow._collectives import broadcast_all
from halay.tensorflow._compat import runs_unasked


def broadcast_(
    variables: Iterable[Any], root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Overwrite variables with the root's, and return their new values."""
    variables = list(variables)
    values = broadcast_all(variables, root_rank, name, process_set)
    assigned = [variable.assign(value) for variable, value in zip(variables, values, strict=True)]
    if runs_unasked():
        return values
    with tf.control_dependencies([getattr(result, "op", result) for result in assigned]):
        return [tf.identity(value) for value in values]


def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set, inplace: bool = False
) -> Any:
    """Overwrite variables with the root's. In a session's graph, returns the op to run. `inplace` changes nothing."""
    # tf_keras lists a lookup layer's table among the weights. As in Keras 3, it stays each rank's own.
    variables = [variable for variable in variables if not hasattr(variable, "get_tensors")]
    values = broadcast_(variables, root_rank, process_set=process_set)
    return None if runs_unasked() else tf.group(values)


def broadcast_global_variables(root_rank: int) -> Any:
    """The op that overwrites a session's global variables with the root's."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            "TensorFlow 2 has no global variables, so broadcast_global_variables() would do nothing. "
            "Use broadcast_variables(model.variables, root_rank), and the same for the optimizer's."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Runs `broadcast_global_variables` once a MonitoredTrainingSession has initialised or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)
