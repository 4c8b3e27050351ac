"""Elastic training with a state of arrays and other Python values."""

from halay._elastic.loop import run
from halay._elastic.object_state import ObjectState
from halay._elastic.state import State

__all__ = ["ObjectState", "State", "run"]
