from halay.tensorflow import *  # noqa: F403
from halay.tensorflow import __getattr__ as __getattr__
