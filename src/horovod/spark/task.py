from halay.spark.task import get_available_devices as get_available_devices
