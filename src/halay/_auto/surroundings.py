"""Makes a rank's environment look like that of a lone process with one GPU."""

import os
from typing import Any

from halay._config import RENDEZVOUS_VARIABLE, SECRET_VARIABLE, Placement
from halay._launch.plain import GPU_VARIABLE
from halay._launch.torchrun import is_set_for_each_rank

_OURS = {RENDEZVOUS_VARIABLE, SECRET_VARIABLE, "MASTER_ADDR", "MASTER_PORT", *Placement().as_environment()}


def hide_launcher() -> None:
    """Libraries that see LOCAL_RANK or WORLD_SIZE start distributing by themselves, and so could a child process."""
    for name in list(os.environ):
        if name in _OURS or is_set_for_each_rank(name) or name.startswith(("OMPI_COMM_WORLD_", "PMI_", "PMIX_")):
            del os.environ[name]


def keep_own_gpu() -> None:
    """Many scripts begin by choosing GPU 0, which would put every rank there. They may still hide all GPUs."""
    own = os.environ.get(GPU_VARIABLE)
    if not own:
        return

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: Any) -> None:
            is_choice = name == GPU_VARIABLE and isinstance(value, str) and value.strip() not in ("", "-1")
            super().__setitem__(name, own if is_choice else value)

    os.environ.__class__ = Environment
