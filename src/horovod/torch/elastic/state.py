from halay.torch.elastic.state import *  # noqa: F403
from halay.torch.elastic.state import __all__ as __all__
