from halay.torch import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
