from halay.ray.ray_logger import *  # noqa: F403
from halay.ray.ray_logger import __all__ as __all__
