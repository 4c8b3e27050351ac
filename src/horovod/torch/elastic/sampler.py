from halay.torch.elastic.sampler import *  # noqa: F403
from halay.torch.elastic.sampler import __all__ as __all__
