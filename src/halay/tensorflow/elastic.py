"""Elastic training: the states, and the decorator that calls the training function again."""

from halay._elastic.object_state import ObjectState
from halay._elastic.state import State
from halay.tensorflow._elastic import TensorFlowKerasState, TensorFlowState, run

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]
