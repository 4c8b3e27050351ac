from halay.keras.callbacks import *  # noqa: F403
