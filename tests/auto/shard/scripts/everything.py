"""The cases of several scripts, for the price of one job."""

import checkpoints  # noqa: F401
import training  # noqa: F401
from common import main

main()
