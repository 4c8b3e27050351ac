"""Elastic training with fit(): the state, and the callbacks that keep and commit it."""

from typing import Any

from halay._keras import elastic_callbacks as _shared
from halay.tensorflow._elastic import TensorFlowKerasState
from halay.tensorflow.keras._callbacks import _Callback


class KerasState(TensorFlowKerasState):
    """A built model, its optimizer, and further values, such as `batch` and `epoch`, which become attributes.

    `optimizer` defaults to the compiled one. Keywords that are layers, optimizers or variables keep their identity too.
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)


class CommitStateCallback(_shared.CommitState, _Callback):
    __doc__ = _shared.CommitState.__doc__


class UpdateBatchStateCallback(_shared.UpdateBatchState, _Callback):
    __doc__ = _shared.UpdateBatchState.__doc__


class UpdateEpochStateCallback(_shared.UpdateEpochState, _Callback):
    __doc__ = _shared.UpdateEpochState.__doc__
