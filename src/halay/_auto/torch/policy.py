"""What `--shard` changes about splitting by rows."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass
class Policy:
    # No rank can run the model by itself. So checks run on all at once, and on a few rows.
    is_spread: bool = False
    # Before each outermost call.
    prepare: Callable[[nn.Module], None] = lambda module: None
    # Such a tensor differs between ranks by design, and its gradient is averaged elsewhere.
    is_sharded: Callable[[Tensor], bool] = lambda tensor: False
    # Around a call that may be undone: a check, or one on a share of the rows. In it, an Obstacle may be raised.
    trying: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


policy = Policy()
