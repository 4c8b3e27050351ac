from halay.tensorflow.keras.callbacks import *  # noqa: F403
from halay.tensorflow.keras.callbacks import __all__ as __all__
