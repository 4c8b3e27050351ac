from halay.torch import SyncBatchNorm as SyncBatchNorm
