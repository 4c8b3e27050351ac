from halay.ray import RayExecutor as RayExecutor
from halay.ray._settings import MiniSettings as MiniSettings
