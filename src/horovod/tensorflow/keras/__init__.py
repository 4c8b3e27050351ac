from halay.tensorflow.keras import *  # noqa: F403
