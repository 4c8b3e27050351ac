from halay.torch.elastic.state import *  # noqa: F403
