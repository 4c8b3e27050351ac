"""The elastic state of a Keras model, for every Keras."""

from typing import Any

from halay._elastic.object_state import ObjectState
from halay._errors import HostsUpdatedInterrupt
from halay._graphs import accumulation
from halay._graphs.resizing import place
from halay._keras import _compat
from halay._keras.backend import Backend
from halay._keras.distribution import innermost
from halay._keras.elastic_callbacks import EPOCH_LENGTH
from halay._keras.preprocessing import compare_vocabularies
from halay._keras.snapshots import Training
from halay._keras.variables import optimizers_of
from halay._runtime import current


class ModelState(ObjectState):
    def __init__(self, backend: Backend, model: Any, optimizer: Any, values: dict[str, Any]) -> None:
        super().__init__()
        if not _has_variables(model):
            raise TypeError(f"{type(self).__name__} needs a Keras model first, and not {model!r}.")
        if optimizer is not None and not hasattr(optimizer, "apply_gradients"):
            raise TypeError(f"optimizer must be a Keras optimizer, not {optimizer!r}.")
        optimizers = {name: value for name, value in values.items() if isinstance(value, backend.optimizer_types)}
        models = {"model": model} | {n: v for n, v in values.items() if n not in optimizers and _has_variables(v)}
        for name, found in models.items():
            if not getattr(found, "built", True):
                raise ValueError(f"Model must be built first. Run `{name}.build(input_shape)`, or call it on a batch.")
        self._backend = backend
        self._model_names = list(models)
        self._optimizer_names = ["optimizer", *optimizers]
        self._traced_for = place() if current.session else None
        self._optimizer = optimizer
        self._training = Training(backend, self._models, self._optimizers)
        for name, value in (models | optimizers).items():
            if hasattr(ModelState, name):
                raise ValueError(f'"{name}" is a method of every state. Give the value another name.')
            setattr(self, name, value)
        plain = {name: value for name, value in values.items() if name not in models | optimizers}
        self._add({**plain, EPOCH_LENGTH: None}, {"model": self._training})
        self._committed_objects = self._objects()
        self._execution_lengths: list[tuple[Any, Any]] = []

    @property
    def optimizer(self) -> Any:
        """The one that was given, or else the one that the model is compiled with."""
        return getattr(self.model, "optimizer", None) if self._optimizer is None else self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def save(self) -> None:
        super().save()
        self._committed_objects = self._objects()

    def restore(self) -> None:
        self._assign(self._committed_objects)
        super().restore()

    def on_reset(self) -> None:
        for variable, length in self._execution_lengths:
            self._backend.write(variable, length)
        self._forget_stale_traces()
        super().on_reset()

    def check_host_updates(self) -> None:
        models = list(self._models().values())
        self._backend.settle(models)
        try:
            super().check_host_updates()
        except HostsUpdatedInterrupt:
            self._backend.interrupt(models)
            raise

    def sync(self) -> None:
        models = list(self._models().values())
        self._backend.settle(models)
        self._forget_stale_traces()
        for model in models:
            _compat.drop_validation_data(model)
        lengths = _compat.execution_lengths(models)
        self._execution_lengths = list(zip(lengths, self._backend.read_all(lengths), strict=True))
        held = self._training.accumulators()
        if means := accumulation.pool(self._backend.read_all(held), self._commit_number):
            self._backend.write_all(held, means)
        super().sync()
        compare_vocabularies(models, self._backend)
        ModelState.save(self)  # Rank 0's snapshot lacks what this rank keeps for itself.

    def _forget_stale_traces(self) -> None:
        if self._traced_for != place():
            self._backend.forget_traces(list(self._models().values()))
            self._traced_for = place()

    def _objects(self) -> dict[str, Any]:
        """The attributes that keep their identity. The compiled optimizer belongs to its model."""
        return {name: getattr(self, name) for name in (*self._model_names, "_optimizer", *self._optimizer_names[1:])}

    def _models(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._model_names}

    def _optimizers(self) -> dict[str, Any]:
        """Those that were given, and those that the models have by now."""
        found = {name: getattr(self, name) for name in self._optimizer_names if getattr(self, name) is not None}
        for name, model in self._models().items():
            for index, optimizer in enumerate(optimizers_of(model, self._backend)):
                # compile() may have put a LossScaleOptimizer around one that was given.
                same = (key for key, known in found.items() if innermost(known) is innermost(optimizer))
                key = next(same, f"{name} optimizer {index}")
                if key not in found or optimizer is not innermost(optimizer):
                    found[key] = optimizer
        return found


def _has_variables(value: Any) -> bool:
    """Whether it is a layer, a tf.Module or a variable. Reading the variables of an unbuilt model may raise."""
    kind = type(value)
    return hasattr(kind, "trainable_variables") or (hasattr(kind, "assign") and hasattr(kind, "trainable"))
