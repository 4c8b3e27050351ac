from halay.spark import *  # noqa: F403
from halay.spark import __all__ as __all__
