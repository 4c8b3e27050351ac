from halay._elastic.object_state import ObjectState as ObjectState
from halay._elastic.state import State as State
