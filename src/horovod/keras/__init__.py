from halay.keras import *  # noqa: F403
from halay.keras import __all__ as __all__
