from halay.tensorflow import *  # noqa: F403
