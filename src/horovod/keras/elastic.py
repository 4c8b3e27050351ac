from halay.keras.elastic import *  # noqa: F403
