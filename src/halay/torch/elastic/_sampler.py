"""ElasticSampler.

An epoch is one order of the samples, whatever the job's size, and the ranks take turns along it. So the samples that
have been trained are always its beginning, and one number says which they are.
"""

import operator
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from halay._api.basics import is_initialized, rank, size


class ElasticSampler(Sampler[int]):
    """Shares a data set out among the ranks. After a reset, it shares out what is left of the epoch.

    Keep it in the `TorchState`, call `record_batch` after each batch, and `set_epoch` between epochs.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        # Counted over all ranks.
        self.processed_num = 0
        self._is_resuming = False
        self._orders: dict[tuple[object, ...], np.ndarray[Any, Any]] = {}
        self.reset()

    @property
    def remaining_indices(self) -> list[int]:
        """The samples that the last `reset` shared out."""
        return list(self._order()[self._start :].tolist())

    @property
    def indices(self) -> list[int]:
        """This rank's share. Where the last round is short, samples repeat, so that all ranks have equally many."""
        turns = np.arange(self.rank, self.total_size, self.num_replicas)
        return list(self._order()[self._start :].take(turns, mode="wrap").tolist())

    def set_epoch(self, epoch: int) -> None:
        """Begin an epoch, in an order of its own. The epoch that a reset has just interrupted goes on instead."""
        if not (self._is_resuming and epoch == self.epoch):
            self.epoch, self.processed_num = epoch, 0
        self._is_resuming = False
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Every rank has trained its next `batch_size` samples. For a short last batch, the usual size will do."""
        if operator.index(batch_size) < 0:
            raise ValueError(f"batch_size must be 0 or more, not {batch_size}.")
        self._is_resuming = False
        self.processed_num = min(self.processed_num + int(batch_size) * self.num_replicas, len(self.dataset))

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._is_resuming = True
        self.reset()

    def reset(self) -> None:
        """Share out the samples that are not yet recorded, among the present ranks."""
        self.rank, self.num_replicas = rank(), size()
        self._start = min(self.processed_num, len(self.dataset))
        self.num_samples = -((self._start - len(self.dataset)) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        self._follow_job()
        self._is_resuming = False
        return iter(self.indices)

    def __len__(self) -> int:
        self._follow_job()
        return self.num_samples

    def _follow_job(self) -> None:
        """No state resets a sampler that is outside it, such as one for validation."""
        if is_initialized() and (self.rank, self.num_replicas) != (rank(), size()):
            self.reset()

    def _order(self) -> np.ndarray[Any, Any]:
        length, seed = len(self.dataset), (self.seed + self.epoch) % 2**32
        key = (length, seed, self.shuffle)
        if key not in self._orders:
            # NumPy promises never to change RandomState's results, so a checkpoint's position outlasts upgrades.
            self._orders = {key: np.random.RandomState(seed).permutation(length) if self.shuffle else np.arange(length)}
        return self._orders[key]
