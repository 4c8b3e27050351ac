"""The callbacks. A binding joins each with a subclass of its Keras's `Callback` that sets `_backend`."""

import numbers
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from halay._api.basics import rank, size
from halay._keras import _compat
from halay._keras.backend import Backend
from halay._keras.distribution import innermost, state_of
from halay._keras.elastic_callbacks import number_epoch
from halay._keras.preprocessing import compare_vocabularies, renew_statistics
from halay._keras.variables import shared_variables
from halay._runtime import membership

Logs = dict[str, Any] | None


class _Callback:
    _backend: Backend
    model: Any
    params: Any


class BroadcastGlobalVariables(_Callback):
    """Gives every rank the root's weights and optimizer state before the first step, except `local_variables`."""

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._local: list[Any] = []
        self._sent: int | None = None
        self._generation = 0
        self._last_model: weakref.ref[Any] | None = None
        if local_variables is not None:
            is_one = hasattr(local_variables, "shape") or not isinstance(local_variables, Iterable)
            for variable in [local_variables] if is_one else local_variables:
                self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leave this variable as each rank has it."""
        if not hasattr(var, "assign"):
            raise ValueError(f"local_variables must be variables, not {type(var).__name__}.")
        self._local.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        member = membership.of_this_process()
        if member is not None and member.generation != self._generation:  # A newcomer's callback has yet to run.
            self._generation, self.broadcast_done, self._sent = member.generation, False, None
        last, self._last_model = self._last_model, weakref.ref(self.model)
        # Together, as the root alone may have loaded another model.
        if self.broadcast_done and last is not None and any(self._backend.gather(last() is not self.model)):
            self.broadcast_done, self._sent = False, None
        optimizer = innermost(self.model.optimizer)
        state = state_of(optimizer)
        if state is not None and state.is_newer_than_step and hasattr(self.model, "make_train_function"):
            state.is_newer_than_step = False
            self.model.make_train_function(force=True)

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # Not at the start of training, when another callback may have a checkpoint still to restore.
        if not self.broadcast_done:
            self._backend.when_built(self.model, self._broadcast_early)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        variables = shared_variables(self.model, self._backend, self._local)
        if any(self._backend.gather(len(variables) != self._sent)):  # The step itself has made variables.
            self._broadcast(variables)
        compare_vocabularies([self.model], self._backend)
        self.broadcast_done = True

    def _broadcast_early(self) -> None:
        variables = shared_variables(self.model, self._backend, self._local)
        if len(set(self._backend.gather(len(variables)))) == 1:
            self._broadcast(variables)
            self._sent = len(variables)

    def _broadcast(self, variables: list[Any]) -> None:
        self._backend.broadcast_variables(variables, self.root_rank)
        renew_statistics([self.model], self._backend)


class MetricAverage(_Callback):
    """Replaces each epoch's metrics with their mean over the ranks. List it before the callbacks that read them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        own = {name: array for name, value in logs.items() if (array := self._as_numbers(value)) is not None}
        # Gathered by name, as some ranks may have metrics that the others lack.
        gathered = self._backend.gather(own)
        for name in dict.fromkeys(name for metrics in gathered for name in metrics):
            values = [metrics[name] for metrics in gathered if name in metrics]
            if len({value.shape for value in values}) > 1:
                shapes = ", ".join(str(value.shape) for value in values)
                raise ValueError(f'The metric "{name}" cannot be averaged, as the ranks have the shapes {shapes}.')
            mean = np.mean(values, axis=0)
            logs[name] = mean if mean.ndim else float(mean)

    def _as_numbers(self, value: Any) -> Any:
        if hasattr(value, "shape") and not isinstance(value, np.ndarray | np.generic):
            value = self._backend.read(value)
        if not isinstance(value, numbers.Real | np.ndarray | np.generic | list | tuple):
            return None
        try:
            return None if np.asarray(value).dtype.kind in "SUO" else np.asarray(value, np.float64)
        except ValueError:  # A ragged list.
            return None


class LearningRateSchedule(_Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, from `start_epoch` until before `end_epoch`.

    A constant `multiplier` applies once more with each epoch after the first. Without `staircase` the rate changes
    with every batch, and the epoch has a fraction. `momentum_correction` rescales the velocity to the new rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required. Pass the learning rate that the multiplier scales.")
        self.initial_lr = initial_lr
        self.multiplier = multiplier if callable(multiplier) else lambda epoch: multiplier ** (epoch - start_epoch)
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._steps = 1
        self._is_first_batch = True

    def on_train_begin(self, logs: Logs = None) -> None:
        name = type(self).__name__
        if isinstance(innermost(self.model.optimizer).get_config().get("learning_rate"), dict):
            raise ValueError(f"{name} cannot set a learning rate that is a schedule. Give the optimizer a number.")
        steps = self.steps_per_epoch or self.params.get("steps")
        if not steps and self.params.get("samples") and self.params.get("batch_size"):
            steps = -(-self.params["samples"] // self.params["batch_size"])
        if not steps and not self.staircase:
            raise ValueError(f"The length of an epoch is unknown. Pass steps_per_epoch to {name} or to fit().")
        self._steps = steps or 1
        if membership.of_this_process() is not None:  # Each worker has scaled it by the size that it began with.
            self.initial_lr = self._backend.gather(self.initial_lr)[0]

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = number_epoch(self.params, epoch)
        self._is_first_batch = True

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        is_first, self._is_first_batch = self._is_first_batch, False  # A resumed epoch has no batch 0.
        if self._is_active() and (is_first or not self.staircase):
            epoch = self.current_epoch if self.staircase else self.current_epoch + batch / self._steps
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _is_active(self) -> bool:
        return self.start_epoch <= self.current_epoch and (
            self.end_epoch is None or self.current_epoch < self.end_epoch
        )

    def _rate(self) -> float:
        return float(self._backend.read(self.model.optimizer.learning_rate))

    def _set_rate(self, rate: float) -> None:
        optimizer, before = innermost(self.model.optimizer), self._rate()
        self._backend.write(optimizer.learning_rate, rate)
        # Only these keep the rate inside their velocity. Their `momentum` is a constant of the compiled step.
        has_velocity = any(kind.__name__ in ("SGD", "RMSprop") for kind in type(optimizer).__mro__)
        if self.momentum_correction and has_velocity and before and rate != before:
            self._backend.scale(_compat.velocities(optimizer), float(rate / before))


class LearningRateWarmup(LearningRateSchedule):
    """Raises the learning rate in a line from `initial_lr / size()` to `initial_lr`, over `warmup_epochs`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Counted from the batch's end, so that the last batch has the full rate.
            progress = min(1.0, (epoch + 1 / self._steps) / warmup_epochs)
            return (1 + progress * (size() - 1)) / size()

        super().__init__(initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch)
        self.warmup_epochs = warmup_epochs
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        number = self.current_epoch
        if number < self.warmup_epochs <= number + 1:
            self._set_rate(self.initial_lr)  # With steps_per_execution, no callback sees the last batch begin.
            if self.verbose and rank() == 0:
                print(f"\nEpoch {number + 1}: the warm-up has reached the learning rate {self.initial_lr:g}.")
        super().on_epoch_end(epoch, logs)


class BestCheckpoint:
    """A ModelCheckpoint that keeps only the best model. Give it a `filepath`, here or as an attribute."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: Any = None,
    ) -> None:
        # Keras 3 checks the ending of the path at once.
        path = filepath or ("unset.weights.h5" if save_weights_only else "unset.keras")
        checkpoint: Any = super()
        checkpoint.__init__(path, monitor, verbose, True, save_weights_only, mode, save_freq)
        if filepath is None:
            self.filepath = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has nowhere to save. Pass `filepath`, or set that attribute.")
        super().on_train_begin(logs)
