from halay.tensorflow.elastic import *  # noqa: F403
from halay.tensorflow.elastic import __all__ as __all__
