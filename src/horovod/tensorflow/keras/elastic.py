from halay.tensorflow.keras.elastic import *  # noqa: F403
