"""Plain PyTorch scripts."""

import importlib
from typing import Any

import torch

from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.torch import backward, calls, loaders, split_data
from halay._config import Mode, usable_cores
from halay._runtime import current


def install(mode: Mode) -> None:
    if mode is Mode.SHARD:
        importlib.import_module("halay._auto.shard").install()
    if mode is Mode.SPLIT_DATA:
        loaders.install()
        backward.install(split_data.OwnLosses())
        calls.install(split_data.forward)
    else:
        backward.install(backward.Losses())
        calls.install(calls.split)
    if torch.distributed.is_available():
        wrap((torch.distributed, "init_process_group"), _refuse_process_group)
    threads = torch.get_num_threads()

    def take_all_cores() -> None:
        if torch.get_num_threads() == threads == max(1, usable_cores() // lockstep.size):
            torch.set_num_threads(usable_cores())

    lockstep.when_alone(take_all_cores)


def _refuse_process_group(*args: Any, **kwargs: Any) -> None:
    current.refuse_if_borrowed("init_process_group()")
