from halay.keras.elastic import *  # noqa: F403
from halay.keras.elastic import __all__ as __all__
