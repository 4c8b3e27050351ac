from halay.tensorflow.elastic import *  # noqa: F403
