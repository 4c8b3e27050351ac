"""What the shared code needs from the framework beneath Keras."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from halay._api.gradient_options import Reduction
from halay._api.objects import allgather_object
from halay._elastic import loop
from halay._keras import optimizer
from halay._keras.distribution import Options


class Reducer(Protocol):
    def keep_local(self, variable: Any) -> None: ...

    def reduce(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]: ...


class Backend(abc.ABC):
    """The defaults suit Keras 3."""

    def __init__(self, keras: Any, collectives: Any) -> None:
        self.keras = keras
        self.collectives = collectives

    @abc.abstractmethod
    def reducer(self, reduction: Reduction, scales_local: bool) -> Reducer: ...

    @property
    def optimizer_types(self) -> tuple[type, ...]:
        return (self.keras.optimizers.Optimizer,)

    def hook(self, plain: Any, options: Options) -> None:
        """Make an optimizer reduce its gradients."""
        optimizer.hook(plain, options)

    def untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Hide a function from the framework's source-to-source compiler."""
        return function

    def tensor(self, value: Any) -> Any:
        """A dense tensor."""
        return self.keras.ops.convert_to_tensor(value, sparse=False)

    def is_in_session(self) -> bool:
        return False

    def buffers(self, model: Any) -> list[Any]:
        """Stand-ins with `assign` and `shape` for the model's state that Keras does not list among its weights."""
        return []

    def result(self, tensor: Any) -> Any:
        """Run a tensor, if it belongs to a session's graph."""
        return tensor

    def read(self, value: Any) -> Any:
        return self.keras.ops.convert_to_numpy(value)

    def write(self, variable: Any, value: Any) -> None:
        variable.assign(value)

    def scale(self, variables: Sequence[Any], factor: float) -> None:
        for variable in variables:
            variable.assign(variable * factor)

    def leftover(self, accumulator: Any) -> Any:
        """What earlier passes left for a variable that has no gradient in this one. Nothing, in a fixed graph."""
        return None

    def gather(self, obj: Any) -> list[Any]:
        return allgather_object(obj)

    def broadcast_variables(self, variables: Sequence[Any], root_rank: int) -> None:
        for variable in variables:
            variable.assign(self.collectives.broadcast(variable.value, root_rank))

    def broadcast_global_variables(self, root_rank: int) -> None:
        raise RuntimeError(
            "Keras has no global variables, so broadcast_global_variables() would do nothing. Give fit() a "
            "BroadcastGlobalVariablesCallback, or call broadcast_variables(model.weights, root_rank)."
        )

    def when_built(self, model: Any, action: Callable[[], None]) -> None:
        """Called just before fit()'s first step. Run `action` before that step, once the variables exist."""
        action()

    def read_all(self, variables: Sequence[Any]) -> list[Any]:
        """Copies, as NumPy arrays."""
        return [np.array(self.read(variable)) for variable in variables]

    def write_all(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        for variable, array in zip(variables, arrays, strict=True):
            self.write(variable, np.array(array))  # A framework may take over the array's memory.

    def run_elastic(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return loop.run(func)

    def settle(self, models: Sequence[Any]) -> None:
        """Make the variables hold the results of all steps so far, or raise the error of one."""
        return

    def abandon(self, models: Sequence[Any]) -> None:
        """Drop the steps in flight and their errors, because every variable is about to be overwritten."""
        return

    def interrupt(self, models: Sequence[Any]) -> None:
        """An exception is about to end fit(), and training will go on afterwards."""
        return

    def forget_traces(self, models: Sequence[Any]) -> None:
        """The rank or the size has changed, which a model's own code may have put into its compiled steps."""
        for model in models:
            for name in ("train_function", "test_function", "predict_function"):
                if getattr(model, name, None) is not None:
                    setattr(model, name, None)


class DenseReducer:
    """A `Reducer` around a function that reduces all the gradients that it is given."""

    def __init__(
        self, reduce: Callable[[list[Any], list[Any], Reduction], Any], reduction: Reduction, scales_local: bool
    ) -> None:
        self._reduce = reduce
        self._reduction = reduction
        self._scales_local = scales_local
        self._local: dict[int, Any] = {}

    def keep_local(self, variable: Any) -> None:
        self._local[id(variable)] = variable

    def reduce(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        results = list(grads)
        if not self._reduction.is_needed():
            return results
        shared = []
        for index, variable in enumerate(variables):
            if id(variable) not in self._local:
                shared.append(index)
            elif self._scales_local and grads[index] is not None:
                results[index] = grads[index] / len(self._reduction.process_set.ranks)
        if shared:
            reduced = self._reduce([grads[i] for i in shared], [variables[i] for i in shared], self._reduction)
            for index, grad in zip(shared, reduced, strict=True):
                results[index] = grad
        return results
