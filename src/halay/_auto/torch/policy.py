"""What `--shard` changes about splitting by rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass
class Policy:
    # No rank can run the model by itself. So checks run on all at once, on a few rows and without gradients.
    is_spread: bool = False
    # Before each outermost call.
    prepare: Callable[[nn.Module], None] = lambda module: None
    # Such a tensor differs between ranks by design, and its gradient is averaged elsewhere.
    is_sharded: Callable[[Tensor], bool] = lambda tensor: False
    # Such a hook doesn't care which rows it sees.
    is_transparent_hook: Callable[[Any], bool] = lambda hook: False


policy = Policy()
