"""Each contestant's way to train in TensorFlow."""

import json
import os
import socket
from pathlib import Path
from typing import Any

from halay._bench.rank.backends import Backend, placement
from halay._bench.rank.blocks import Blocks
from halay._bench.rank.lockstep import Lockstep, Meeting


class TensorFlowBackend(Backend):
    """As it stands it changes nothing, which makes it the control."""

    exchanges = False
    strategy: Any = None

    def __init__(self, folder: Path) -> None:
        import tensorflow as tf

        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        self.rank, self.size = placement()

    def prepare_training(self, part: str, model: str, lockstep: Meeting) -> Blocks:
        from halay._bench.rank.tensorflow_training import prepare

        return prepare(part, model, self, lockstep)

    def distribute_tape(self, tape: Any) -> Any:
        return tape

    def distribute_optimizer(self, optimizer: Any) -> Any:
        """For `fit`."""
        return optimizer


class HalayTensorFlow(TensorFlowBackend):
    exchanges = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        import halay.tensorflow as hvd

        hvd.init()

    def distribute_tape(self, tape: Any) -> Any:
        import halay.tensorflow as hvd

        return hvd.DistributedGradientTape(tape)

    def distribute_optimizer(self, optimizer: Any) -> Any:
        import halay.tensorflow.keras as hvd

        return hvd.DistributedOptimizer(optimizer)


class Mirrored(TensorFlowBackend):
    exchanges = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        import tensorflow as tf

        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            ports = Lockstep(folder / "ports", self.rank, self.size).gather(placeholder.getsockname()[1])
        workers = [f"127.0.0.1:{port}" for port in ports]
        task = {"type": "worker", "index": self.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy()
