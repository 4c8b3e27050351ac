from halay.ray import BaseHorovodWorker as BaseHorovodWorker
