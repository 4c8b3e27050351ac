"""Elastic training with fit(): the state, and the callbacks that keep and commit it."""

from collections.abc import Callable
from typing import Any

from halay._keras import elastic_callbacks as _shared
from halay._keras.state import ModelState
from halay.keras._backend import backend as _backend
from halay.keras._callbacks import _Callback


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a training function whose first argument is a state.

    The state is synced before each call. When a worker is lost, the state goes back to its last commit and the function
    is called again. When one joins or leaves, the same happens at the next commit, and nothing is undone.
    """
    return _backend.run_elastic(func)


class KerasState(ModelState):
    """A built model, its optimizer, and further values, such as `batch` and `epoch`, which become attributes.

    `optimizer` defaults to the compiled one. Keywords that are layers, optimizers or variables keep their identity too.
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(_backend, model, optimizer, kwargs)


class CommitStateCallback(_shared.CommitState, _Callback):
    __doc__ = _shared.CommitState.__doc__


class UpdateBatchStateCallback(_shared.UpdateBatchState, _Callback):
    __doc__ = _shared.UpdateBatchState.__doc__


class UpdateEpochStateCallback(_shared.UpdateEpochState, _Callback):
    __doc__ = _shared.UpdateEpochState.__doc__
