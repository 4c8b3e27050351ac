from halay.tensorflow.keras.elastic import *  # noqa: F403
from halay.tensorflow.keras.elastic import __all__ as __all__
