"""Elastic training in PyTorch."""

from halay._elastic.object_state import ObjectState
from halay._elastic.state import State
from halay.torch.elastic._run import run
from halay.torch.elastic.sampler import ElasticSampler
from halay.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
