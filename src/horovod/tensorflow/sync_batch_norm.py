from halay.tensorflow import SyncBatchNormalization

__all__ = ["SyncBatchNormalization"]
