"""Elastic training: the states, and the decorator that calls the training function again."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import tensorflow as tf

from halay._elastic import loop
from halay._elastic.object_state import ObjectState
from halay._elastic.state import State
from halay._errors import notice
from halay._graphs import accumulation
from halay._graphs.execute import our_error_in
from halay._keras.state import ModelState
from halay.tensorflow._snapshots import Variables
from halay.tensorflow._wrapper import SUMS

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate a training function whose first argument is a state.

    The state is synced before each call. When a worker is lost, the state goes back to its last commit and the function
    is called again. When one joins or leaves, the same happens at the next commit, and nothing is undone.
    """

    @functools.wraps(func)
    def attempt(*args: Any, **kwargs: Any) -> _Result:
        try:
            return func(*args, **kwargs)
        except (tf.errors.FailedPreconditionError, tf.errors.UnknownError) as error:
            # A peer that ends on a mismatch may fail the graph's other ops meanwhile, which would look like a loss.
            if ours := our_error_in(error.message):
                raise ours from error
            raise

    return loop.run(attempt)


class TensorFlowState(ObjectState):
    """Variables, which keep their identity, and further values as in `ObjectState`.

    In a session's graph, `variables` defaults to the global ones, and `session` to the default one.
    """

    def __init__(self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any) -> None:
        super().__init__()
        named = {name: value for name, value in kwargs.items() if _is_variable(value) and not hasattr(State, name)}
        if variables is None and tf.executing_eagerly() and not named:
            notice("TensorFlow 2 has no global variables, so this TensorFlowState has none. Pass `variables`.")
        self.variables = list(() if variables is None else variables) or tf.compat.v1.global_variables()
        self.session = session or tf.compat.v1.get_default_session()
        for variable in self.variables:
            if not _is_variable(variable):
                raise TypeError(f"variables must be a list of variables, but holds {variable!r}.")
        if self.session is None and not tf.executing_eagerly():
            raise ValueError("In a session's graph, TensorFlowState needs the session. Pass `session`.")
        for name, variable in named.items():
            setattr(self, name, variable)
        self._tracked = Variables(
            lambda: {f"variable {index}": variable for index, variable in enumerate(self.variables)} | named,
            lambda: self.session,
        )
        self._add({name: value for name, value in kwargs.items() if name not in named}, {"variables": self._tracked})

    def sync(self) -> None:
        if means := accumulation.pool(self._tracked.read_accumulated(SUMS), self._commit_number):
            self._tracked.write(self._tracked.collection(SUMS), means)
        super().sync()


class TensorFlowKerasState(ModelState):
    """A built Keras model, its optimizer, and further values as in `ObjectState`. `backend` changes nothing.

    `optimizer` defaults to the compiled one. Keywords that are layers, optimizers or variables keep their identity too.
    """

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any) -> None:
        from halay.tensorflow.keras import _backend  # Only now, because loading it chooses a Keras.

        self.backend = backend
        super().__init__(_backend.backend, model, optimizer, kwargs)


def _is_variable(value: object) -> bool:
    """Keras 3's variables are no tf.Variable."""
    return hasattr(type(value), "assign") and hasattr(type(value), "trainable")
