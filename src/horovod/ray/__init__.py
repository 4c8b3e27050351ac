from halay.ray import *  # noqa: F403
from halay.ray import __all__ as __all__
