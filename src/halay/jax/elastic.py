"""Elastic training: a state of pytrees, and the decorator that calls the training function again."""

from halay._elastic.state import State
from halay.jax._elastic import JaxState, run

__all__ = ["JaxState", "State", "run"]
