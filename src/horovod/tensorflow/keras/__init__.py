from halay.tensorflow.keras import *  # noqa: F403
from halay.tensorflow.keras import __all__ as __all__
