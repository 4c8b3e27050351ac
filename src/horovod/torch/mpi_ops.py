from halay.torch import *  # noqa: F403
from halay.torch import __all__ as __all__
