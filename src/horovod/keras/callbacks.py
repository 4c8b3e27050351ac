from halay.keras.callbacks import *  # noqa: F403
from halay.keras.callbacks import __all__ as __all__
