"""Elastic training with fit(): the state, and the callbacks that keep and commit it."""

from halay.tensorflow._elastic import run
from halay.tensorflow.keras._elastic import (
    CommitStateCallback,
    KerasState,
    UpdateBatchStateCallback,
    UpdateEpochStateCallback,
)

__all__ = ["CommitStateCallback", "KerasState", "UpdateBatchStateCallback", "UpdateEpochStateCallback", "run"]
