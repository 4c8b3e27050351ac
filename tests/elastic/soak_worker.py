"""A worker of the soak: `python -m tests.elastic.soak_worker FOLDER SEED FRAMEWORK [SABOTAGE]`."""

import ctypes
import importlib
import json
import os
import random
import struct
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from halay._errors import HorovodInternalError
from halay._runtime import membership
from tests.elastic import soak_model as model
from tests.elastic.soak_cell import Cell
from tests.elastic.soak_checks import private_memory

_COMMIT_EVERY = 2
_LIBC = ctypes.CDLL(None)


def signal_after(seconds, number):
    """The kernel sends it, so it can come in the middle of a native call."""
    event = struct.pack("Pii48x", 0, number, 0)
    timer = ctypes.c_void_p()
    assert _LIBC.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert _LIBC.timer_settime(timer, 0, struct.pack("4l", 0, 0, *divmod(int(seconds * 1e9) + 1, 10**9)), None) == 0


class Witness:
    """Tells the soak what this worker does. All workers append to one file, so its order is that of the events."""

    def __init__(self, folder):
        self.worker = int(os.environ["HALAY_WORKER"])
        self._log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
        self._cell = Cell(folder, self.worker)
        self._durations = {}
        self._since = time.monotonic()

    def tell(self, kind, **fields):
        os.write(self._log, json.dumps({"kind": kind, "worker": self.worker, **fields}).encode() + b"\n")

    def enter(self, phase):
        now = time.monotonic()
        self._durations[self._cell.phase], self._since = now - self._since, now
        if doom := self._cell.enter(phase):
            number, share = doom
            signal_after(share * min(self._durations.get(phase, 0.001), 0.2), number)


class WithNumpy:
    """The position in an epoch is part of the state."""

    def __init__(self):
        self.hvd = importlib.import_module("halay.numpy")
        self.hvd.init()
        self.state = self.hvd.elastic.ObjectState(weights=model.first_weights(), step=0, epoch=0, position=0)

    def batches(self):
        """For the rest of the epoch."""
        state, hvd = self.state, self.hvd
        order = np.random.default_rng(state.epoch).permutation(model.SAMPLES).tolist()
        while state.position < model.SAMPLES:
            yield order[state.position : state.position + model.BATCH * hvd.size()][hvd.rank() :: hvd.size()]

    def record_batch(self):
        self.state.position += model.BATCH * self.hvd.size()

    def next_epoch(self):
        self.state.epoch, self.state.position = self.state.epoch + 1, 0

    def get_weights(self):
        return self.state.weights

    def set_weights(self, weights):
        self.state.weights = weights

    def sum(self, values):
        return self.hvd.allreduce(values, op=self.hvd.Sum)


class WithTorch:
    def __init__(self):
        self._torch = importlib.import_module("torch")
        self.hvd = importlib.import_module("halay.torch")
        self.hvd.init()
        self._module = self._torch.nn.Module()
        self._module.register_buffer("weights", self._torch.from_numpy(model.first_weights()))
        sampler = self.hvd.elastic.ElasticSampler(range(model.SAMPLES))
        self.state = self.hvd.elastic.TorchState(self._module, sampler=sampler, step=0, epoch=0)

    def batches(self):
        batches = self._torch.utils.data.BatchSampler(self.state.sampler, model.BATCH, drop_last=False)
        for self._index, batch in enumerate(batches):
            yield batch

    def record_batch(self):
        self.state.sampler.record_batch(self._index, model.BATCH)

    def next_epoch(self):
        self.state.epoch += 1
        self.state.sampler.set_epoch(self.state.epoch)

    def get_weights(self):
        return self._module.weights.numpy()

    def set_weights(self, weights):
        self._module.weights.copy_(self._torch.from_numpy(weights))

    def sum(self, values):
        return self.hvd.allreduce(self._torch.from_numpy(values), op=self.hvd.Sum).numpy()


class Worker:
    def __init__(self, folder, witness, binding, sabotage):
        self._stop, self._witness, self._binding, self._sabotage = folder / "stop", witness, binding, sabotage
        self._committed = 0
        self._hoard = []

    def run(self):
        state = self._binding.state
        state.register_reset_callbacks([self._on_reset])
        self._witness.enter("recovery")
        self._binding.hvd.elastic.run(self._train)(state)

    def _on_reset(self):
        self._witness.enter("sync")
        if self._sabotage in _RESET_SABOTAGES:
            self._hoard.append(_RESET_SABOTAGES[self._sabotage](self._binding.state))

    def _train(self, state):
        generation = membership.of_this_process().generation
        # Seen from outside, the arrays of a step and what malloc keeps of them would hide a leak.
        _LIBC.malloc_trim(0)
        self._witness.tell("memory", bytes=private_memory(psutil.Process()))
        try:
            while True:
                for samples in self._binding.batches():
                    self._step(state, generation, samples)
                self._binding.next_epoch()
                if self._binding.sum(np.array([self._stop.exists()], np.float32))[0]:
                    return
        except HorovodInternalError as error:
            self._witness.tell("error", generation=generation, text=str(error))
            raise
        finally:
            self._witness.enter("recovery")

    def _step(self, state, generation, samples):
        witness, binding, hvd = self._witness, self._binding, self._binding.hvd
        witness.enter("compute")
        place = {"generation": generation, "step": state.step, "rank": hvd.rank(), "size": hvd.size()}
        witness.tell("begin", **place, epoch=state.epoch, samples=samples, committed=self._committed)
        time.sleep(0.008)  # It leaves the cores to the newcomers.
        message = model.message(state.step, model.gradient(binding.get_weights(), samples))
        witness.enter("large" if model.is_large(state.step) else "small")
        total = binding.sum(message)
        witness.enter("compute")
        if generation > 1 and (self._sabotage == "replay" or (self._sabotage == "bits" and hvd.rank() == 1)):
            total.flat[0] += 1
        binding.set_weights(model.updated(binding.get_weights(), total))
        binding.record_batch()
        state.step += 1
        witness.tell("end", **place, digest=model.digest(binding.get_weights()))
        if state.step % _COMMIT_EVERY == 0:
            witness.enter("commit")
            state.commit()
            self._committed = state.step
            witness.enter("compute")


# Faults that show that the soak's checks work. With "bits" and "replay", one rank's sums are wrong or all ranks'.
_RESET_SABOTAGES = {
    "hang": lambda state: time.sleep(3600),
    "samples": lambda state: setattr(state, "position", state.position + 1),
    "memory": lambda state: np.ones(2 << 20),
    "threads": lambda state: threading.Thread(target=time.sleep, args=(3600,), daemon=True).start(),
    "files": lambda state: os.open(os.devnull, os.O_RDONLY),
}
SABOTAGES = ("bits", "replay", *_RESET_SABOTAGES)


def main(folder, seed, framework, sabotage=None):
    witness = Witness(Path(folder))
    witness.tell("hello", pid=os.getpid())
    time.sleep(random.Random(f"{seed} {witness.worker}").uniform(0, 0.1))
    Worker(Path(folder), witness, {"numpy": WithNumpy, "torch": WithTorch}[framework](), sabotage).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
