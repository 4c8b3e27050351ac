from halay.torch import *  # noqa: F403
