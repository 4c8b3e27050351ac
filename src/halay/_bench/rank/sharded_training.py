"""Times FSDP2's training steps on one rank."""

from typing import Any

import torch
from torch import nn

from halay._bench.rank import Unsupported
from halay._bench.rank.backends import Backend
from halay._bench.rank.torch_training import TorchBlocks


class ShardedBlocks(TorchBlocks):
    def _distribute(self, model: nn.Module, backend: Backend) -> tuple[nn.Module, torch.optim.Optimizer]:
        try:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard
        except ImportError:
            raise Unsupported(f"torch {torch.__version__} has no FSDP2. Run: pip install --upgrade torch") from None

        mesh = init_device_mesh("cpu", (backend.size,))
        for layer in model.children():
            if list(layer.parameters()):
                fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
        return model, self._model.optimizer(model)

    def _whole(self, tensor: Any) -> torch.Tensor:
        whole: torch.Tensor = tensor.full_tensor()
        return whole
