from halay.spark.task import *  # noqa: F403
from halay.spark.task import __all__ as __all__
