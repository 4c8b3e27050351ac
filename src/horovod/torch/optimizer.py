from halay.torch import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
