from halay.keras import *  # noqa: F403
