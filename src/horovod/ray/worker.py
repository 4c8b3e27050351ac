from halay.ray import BaseHorovodWorker

__all__ = ["BaseHorovodWorker"]
