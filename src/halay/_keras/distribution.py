"""Gives an optimizer a subclass of its own type, which Keras saves as it does the original."""

import types
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from halay._api.compression import NoneCompressor
from halay._api.gradient_options import Reduction


@dataclass(frozen=True)
class Options:
    backend: Any
    reduction: Reduction
    passes: int = 1
    averages_passes: bool = False
    scales_local: bool = True

    def reducer_for(self, op: int) -> Any:
        """For values that are no gradients."""
        reduction = replace(self.reduction, op=op, predivide=1.0, compression=NoneCompressor)
        return self.backend.reducer(reduction, False)


class Sums(NamedTuple):
    """What an optimizer of tf_keras has accumulated. Those of Keras 3 have variables of their own for it."""

    passes: Any
    totals: list[Any]
    variables: list[Any]


class Distribution:
    """The state that one optimizer gains."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reducer = options.backend.reducer(options.reduction, options.scales_local)
        self.local_variables: list[Any] = []
        self.sums: dict[tuple[int, ...], Sums] = {}
        # A model may still hold a step that was traced before this optimizer was distributed.
        self.is_newer_than_step = True

    def __deepcopy__(self, memo: dict[int, Any]) -> "Distribution":
        return type(self)(self.options)


class Distributed:
    """The base of the hooks. An optimizer made by from_config() has the same options, and a state of its own."""

    _halay_options: Options
    _halay_state_type: type[Distribution] = Distribution

    def register_local_var(self, var: Any) -> None:
        """Leave this variable's gradient unreduced, as each rank has its own part of the model in it."""
        if getattr(self, "global_clipnorm", None):
            raise ValueError(
                "With local variables, global_clipnorm would scale the shared gradients differently on each rank. "
                "Use clipnorm or clipvalue."
            )
        state = state_of(self)
        state.reducer.keep_local(var)
        state.local_variables.append(var)


def state_of(optimizer: Any) -> Any:
    """The `Distribution` of an optimizer, or None if it is a plain one."""
    if not isinstance(optimizer, Distributed):
        return None
    attributes = vars(optimizer)  # Keras would track and save what goes through setattr.
    if "_halay_state" not in attributes:
        attributes["_halay_state"] = optimizer._halay_state_type(optimizer._halay_options)
    return attributes["_halay_state"]


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def plain_type(optimizer: Any) -> Any:
    return type(optimizer).__bases__[-1] if isinstance(optimizer, Distributed) else type(optimizer)


def add_hooks(optimizer: Any, hooks: type[Distributed], options: Options, **methods: Any) -> None:
    keras, base = options.backend.keras, type(optimizer)
    # The public module, so that a file saved on one back end opens on another.
    is_builtin = base.__module__.startswith("keras.src.") and hasattr(keras.optimizers, base.__name__)
    module = "keras.optimizers" if is_builtin else base.__module__
    namespace = {"__module__": module, "__doc__": base.__doc__, "_halay_options": options, **methods}
    subclass = types.new_class(base.__name__, (hooks, base), exec_body=lambda body: body.update(namespace))
    registered = keras.utils.get_registered_name(base)
    if ">" in registered:
        # Saved under the same name, which goes on loading as the plain class.
        objects = keras.utils.get_custom_objects()
        previous = objects.pop(registered, base)
        keras.utils.register_keras_serializable(*registered.split(">", 1))(subclass)
        objects[registered] = previous
    optimizer.__class__ = subclass
