"""Calls of tf.functions and tf.Modules.

A tf.function that the script calls gets traces of its own, in which models may be split. Whatever asks for a concrete
function, as saving, exporting and tf.data do, gets a plain one.
"""

import functools
import inspect
import threading
import weakref
from typing import Any

import tensorflow as tf

from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.tensorflow import _compat, loading, meetings, split
from halay._auto.tensorflow.calls import Call
from halay._auto.tensorflow.meetings import Run
from halay._auto.tensorflow.state import state

# For each compiled function, what runs in its place: itself, unless it calls a model.
_stand_ins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_never_split: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    _compat.keep_traces_apart(lambda: state.run is not None and state.current is None and not state.is_plain)
    wrap((_compat.Function, "__call__"), _call_function)
    for slot in ((_compat.Function, "get_concrete_function"), _compat.VECTORIZE):
        wrap(slot, _plainly)
    for api in (tf, tf.compat.v1):
        for name in ("gradients", "hessians"):
            wrap((api, name), _without_tape)
    wrap_modules(_call_module)


def wrap_modules(replacement: Any) -> None:
    """The `__call__` of each class of tf.Module that the script defines."""

    def on_subclass(cls: Any, /, **kwargs: Any) -> None:
        super(tf.Module, cls).__init_subclass__(**kwargs)
        if inspect.isfunction(vars(cls).get("__call__")) and not is_keras(cls):
            wrap((cls, "__call__"), replacement)

    tf.Module.__init_subclass__ = classmethod(on_subclass)


def is_keras(cls: type) -> bool:
    return any(base.__module__.startswith(("keras.", "tf_keras.")) for base in cls.__mro__)


def _call_module(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        method = original if tf.executing_eagerly() else _compat.converted(original, _compat.autograph_status())
        return method(module, *args, **kwargs)

    return split.dispatch(Call(module, function, args, kwargs)) if split.is_wanted() else function(*args, **kwargs)


def _call_function(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    loading.release_iterators((*args, *kwargs.values()))
    if tf.config.functions_run_eagerly():
        enter = functools.partial(original, function)
    else:
        enter = functools.partial(_enter, original, function)
    if getattr(function, "__name__", "") == "__call__" and split.is_wanted():
        module = _compat.instance_of(function)
        if isinstance(module, tf.Module) and not is_keras(type(module)):
            # This makes its variables, and leaves the trace that saving the module looks for.
            if not tf.config.functions_run_eagerly() and tf.executing_eagerly():
                function.get_concrete_function(*args, **kwargs)
            return split.dispatch(Call(module, enter, args, kwargs))
    return enter(*args, **kwargs)


def _enter(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if state.current is not None:
        if not state.current.inlines:
            return original(function, *args, **kwargs)
        with state.having(inlined=True):
            return _compat.body_of(function)(*args, **kwargs)
    is_eager = tf.executing_eagerly()
    # Alone, rank 0 keeps its traces: new ones would start their random numbers again.
    is_ours = lockstep.can_meet or (lockstep.is_alone and threading.current_thread() is threading.main_thread())
    if state.is_plain or not is_ours or is_eager != (state.run is None):
        with state.plain():
            return original(function, *args, **kwargs)
    if state.tapes:
        with state.plain("it is called in a tf.function, and the tape is outside that"):
            return original(function, *args, **kwargs)
    stand_in = _stand_in(function, args, kwargs) if _compat.is_compiled(function) else function
    if _compat.is_compiled(stand_in):
        with state.plain():
            return original(function, *args, **kwargs)
    with state.having(stands_for_xla=state.stands_for_xla or stand_in is not function):
        return _run(original, stand_in, args, kwargs) if is_eager else original(stand_in, *args, **kwargs)


def _run(original: Any, function: Any, args: Any, kwargs: Any) -> Any:
    run = Run(function, may_split=function not in _never_split)
    meetings.set_run(run)
    try:
        with state.having(run=run), run.timing:
            result = original(function, *args, **kwargs)
    finally:
        meetings.set_run(None)
    if run.trouble and not lockstep.is_alone and lockstep.meet("the end of a tf.function") is not None:
        lockstep.disband(run.trouble)
    return result


def _stand_in(function: Any, args: Any, kwargs: Any) -> Any:
    """XLA fixes the number of rows, and holds no collective on a GPU. So a function that calls a model goes without."""
    if function not in _stand_ins:
        models: list[str] = []
        if lockstep.can_meet:
            with state.having(survey=models):
                function.get_concrete_function(*args, **kwargs)
        _stand_ins[function] = _compat.uncompiled_twin(function) if models else None
        if models:
            ledger.remark("jit_compile was turned off for the functions that call a model, which XLA cannot split.")
    return _stand_ins[function] or function


def _plainly(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with state.plain():
        return original(*args, **kwargs)


def _without_tape(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if state.run is not None and state.current is None and not state.is_plain:
        state.run.may_split = False
        _never_split.add(state.run.function)
        ledger.note_unsplit(f"The tf.function {state.run.function.__name__}", "it calls tf.gradients, and not a tape")
    return original(*args, **kwargs)
