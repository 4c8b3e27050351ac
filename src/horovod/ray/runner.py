from halay.ray import RayExecutor
from halay.ray._settings import MiniSettings

__all__ = ["MiniSettings", "RayExecutor"]
