from halay.torch.elastic.sampler import *  # noqa: F403
