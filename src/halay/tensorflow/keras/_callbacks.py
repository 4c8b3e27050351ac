"""Horovod's callbacks for fit()."""

from halay._keras import callbacks as _shared
from halay.tensorflow.keras._backend import backend as _backend


class _Callback(_backend.keras.callbacks.Callback):  # type: ignore[name-defined]
    _backend = _backend


class BroadcastGlobalVariablesCallback(_shared.BroadcastGlobalVariables, _Callback):
    __doc__ = _shared.BroadcastGlobalVariables.__doc__


class MetricAverageCallback(_shared.MetricAverage, _Callback):
    __doc__ = _shared.MetricAverage.__doc__


class LearningRateScheduleCallback(_shared.LearningRateSchedule, _Callback):
    __doc__ = _shared.LearningRateSchedule.__doc__


class LearningRateWarmupCallback(_shared.LearningRateWarmup, _Callback):
    __doc__ = _shared.LearningRateWarmup.__doc__


class BestModelCheckpoint(_shared.BestCheckpoint, _backend.keras.callbacks.ModelCheckpoint):  # type: ignore[name-defined]
    __doc__ = _shared.BestCheckpoint.__doc__
