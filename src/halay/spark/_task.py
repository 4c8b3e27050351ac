"""What a rank can ask about its Spark task."""

import os

from halay.spark._executor import GPUS_VARIABLE


def get_available_devices() -> list[str]:
    """The addresses of the GPUs that Spark has given to this rank's task."""
    return [address for address in os.environ.get(GPUS_VARIABLE, "").split(",") if address]
