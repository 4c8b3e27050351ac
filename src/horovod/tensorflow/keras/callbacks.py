from halay.tensorflow.keras.callbacks import *  # noqa: F403
