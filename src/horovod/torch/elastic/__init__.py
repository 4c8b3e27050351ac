from halay.torch.elastic import *  # noqa: F403
from halay.torch.elastic import __all__ as __all__
from horovod.torch.elastic import sampler, state  # noqa: F401
