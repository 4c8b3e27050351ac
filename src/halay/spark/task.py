"""What a rank can ask about its Spark task."""

from halay.spark._task import get_available_devices

__all__ = ["get_available_devices"]
