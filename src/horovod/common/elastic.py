from halay._elastic.object_state import ObjectState
from halay._elastic.state import State

__all__ = ["ObjectState", "State"]
