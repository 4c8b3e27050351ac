from halay.ray.ray_logger import configure as configure
from halay.ray.ray_logger import log as log
