"""Every use of TensorFlow's private API under `--auto`. tests/auto/tensorflow/test_compat.py pins each."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from halay._importing import require

require("tensorflow", "Distributing a plain script")

import tensorflow as tf
from tensorflow.python.autograph.core import config
from tensorflow.python.checkpoint import checkpoint
from tensorflow.python.data.ops import dataset_ops, iterator_ops
from tensorflow.python.data.util import structure
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import function_context, polymorphic_function
from tensorflow.python.framework import op_callbacks, random_seed
from tensorflow.python.lib.io import _pywrap_file_io, file_io
from tensorflow.python.ops import (
    gen_logging_ops,
    gen_nn_ops,
    gen_random_ops,
    gen_resource_variable_ops,
    gen_state_ops,
    gen_stateful_random_ops,
    gen_stateless_random_ops_v2,
    stateful_random_ops,
)
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for

from halay._auto.patching import Slot, wrap

config.CONVERSION_RULES += (config.DoNotConvert("halay._auto"),)

Function = polymorphic_function.Function


def _slots(owner: Any, *names: str) -> list[Slot]:
    return [(owner, name) for name in names]


# Each takes the shape first.
STATEFUL_DRAWS = _slots(
    gen_random_ops, "random_uniform", "random_uniform_int", "random_standard_normal", "truncated_normal"
)
STATELESS_DRAWS = _slots(
    gen_stateless_random_ops_v2,
    "stateless_random_uniform_v2",
    "stateless_random_uniform_int_v2",
    "stateless_random_normal_v2",
    "stateless_truncated_normal_v2",
)
KEY_OF_SEED: Slot = (gen_stateless_random_ops_v2, "stateless_random_get_key_counter")
# Each takes a handle and a value.
ASSIGNMENTS = _slots(
    gen_resource_variable_ops, "assign_variable_op", "assign_add_variable_op", "assign_sub_variable_op"
)
SCATTERS = [
    (module, name)
    for module in (gen_resource_variable_ops, gen_state_ops)
    for name in dir(module)
    if name.startswith("resource_scatter_") and not name.endswith("_eager_fallback")
]
GENERATOR_STEP: Slot = (gen_stateful_random_ops, "rng_read_and_skip")
PRINT: Slot = (gen_logging_ops, "print_v2")
FUSED_BATCH_NORM: Slot = (gen_nn_ops, "fused_batch_norm_v3")
SEEDS_OF_OP: Slot = (random_seed, "get_seed")
SYSTEM_ENTROPY: Slot = (stateful_random_ops, "non_deterministic_ints")
VECTORIZE: Slot = (parallel_for, "_pfor_impl")
TAPE_STARTS: Slot = (tf.GradientTape, "_push_tape")
TAPE_STOPS: Slot = (tf.GradientTape, "_pop_tape")
DATASET_ITER: Slot = (dataset_ops.DatasetV2, "__iter__")
DATASET_CACHE: Slot = (dataset_ops.DatasetV2, "cache")
NEXT: Slot = (iterator_ops.OwnedIterator, "_next_internal")
NEXT_AS_OPTIONAL: Slot = (iterator_ops.OwnedIterator, "get_next_as_optional")
# Beneath tf.train.Checkpoint, whose count of saves every rank must keep.
CHECKPOINT_SAVE: Slot = (checkpoint.TrackableSaver, "save")
CHECKPOINT_RESTORE: Slot = (checkpoint.TrackableSaver, "restore")
# Beneath tf.io.gfile. The number is that of the paths which each takes first.
FILE_CHANGES = {
    **dict.fromkeys(_slots(_pywrap_file_io, "CreateDir", "RecursivelyCreateDir", "DeleteFile", "DeleteRecursively"), 1),
    **dict.fromkeys(_slots(_pywrap_file_io, "CopyFile", "RenameFile"), 2),
    (file_io, "atomic_write_string_to_file"): 1,
}
FILE_READS = _slots(
    _pywrap_file_io, "FileExists", "IsDirectory", "Stat", "GetChildren", "GetMatchingFiles", "BufferedInputStream"
)
WRITABLE_FILE: Slot = (_pywrap_file_io, "WritableFile")


def keep_traces_apart(is_special: Callable[[], bool]) -> None:
    """A tf.function has one set of traces for the times when `is_special()`, and one for the others."""

    def make_context(original: Any, *args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        return context._replace(context=(context.context, "halay")) if is_special() else context

    wrap((function_context, "make_function_context"), make_context)


def as_tf_variable(variable: Any) -> Any:
    """The one in a Keras 3 variable, or None if it has none yet. Under mixed precision `value` is only a cast of it."""
    value = variable if isinstance(variable, tf.Variable) else getattr(variable, "_value", None)
    return value if isinstance(value, tf.Variable) else None


def is_tracking_attribute(name: str) -> bool:
    """Whether it is one in which TensorFlow lists a module's parts for checkpoints."""
    return name.startswith("_self_")


def is_compiled(function: Any) -> bool:
    return bool(function._jit_compile)


def uncompiled_twin(function: Any) -> Any:
    twin = function._clone(None)
    twin._jit_compile = False
    return twin


def body_of(function: Any) -> Any:
    """What a tf.function would trace, to be called in its place."""
    if tf.executing_eagerly() or not function._autograph:
        return function.python_function
    enabled = type(status := autograph_status())(type(status.status).ENABLED)
    return converted(function.python_function, enabled)


def instance_of(function: Any) -> Any:
    """The object whose method this tf.function is, or None."""
    target = getattr(getattr(function, "__wrapped__", None), "__self__", None)
    return getattr(target, "target", None)


def autograph_status() -> Any:
    return tf.__internal__.autograph.control_status_ctx()


def converted(function: Any, status: Any) -> Any:
    """The function as AutoGraph would have called it, had no wrapper come between."""
    return tf.__internal__.autograph.tf_convert(function, status, convert_by_default=False)


def record_gradient(outputs: Sequence[Any], inputs: Sequence[Any], backward: Callable[..., Sequence[Any]]) -> None:
    """Unlike tf.custom_gradient, this tells only the tapes, and costs next to nothing."""
    record.record_operation("HalayAuto", list(outputs), list(inputs), backward)


unrecorded = record.stop_recording


@contextlib.contextmanager
def recording(tape: Any) -> Iterator[None]:
    with tape._ensure_recording():
        yield


@contextlib.contextmanager
def watching_ops(callback: Callable[[str, Sequence[Any], Sequence[Any]], None]) -> Iterator[None]:
    """`callback` gets the type, inputs and outputs of each op that this thread runs."""

    def on_op(op_type: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        callback(tf.compat.as_str(op_type), inputs, outputs)

    op_callbacks.add_op_callback(on_op)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(on_op)


class Stage(NamedTuple):
    """A transformation in a tf.data pipeline."""

    kind: str
    dataset: Any
    source: Any
    settings: tuple[Any, ...]


_STAGES = {
    "_BatchDataset": ("batch", "_batch_size", "_drop_remainder"),
    "_ParallelBatchDataset": ("batch", "_batch_size", "_drop_remainder"),
    "_MapDataset": ("map",),
    "_ParallelMapDataset": ("map", "_num_parallel_calls"),
    "_ShuffleDataset": ("shuffle", "_buffer_size", "_seed2", "_reshuffle_each_iteration"),
    "_RepeatDataset": ("repeat", "_count"),
    "_TakeDataset": ("take", "_count"),
    "_SkipDataset": ("skip", "_count"),
    "_PrefetchDataset": ("prefetch",),
    "_OptionsDataset": ("prefetch",),  # Neither changes what comes out.
}


def last_stage(dataset: Any) -> Stage | None:
    """None for a source, and for a transformation whose order or count may depend on the elements."""
    kind, *names = _STAGES.get(type(dataset).__name__, ("",))
    settings = [getattr(dataset, name) for name in names]
    if not kind or any(map(tf.is_symbolic_tensor, settings)):
        return None
    values = tuple(each.numpy().item() if tf.is_tensor(each) else each for each in settings)
    return Stage(kind, dataset, dataset._input_dataset, values)


def apply_map(stage: Stage, element: Any) -> Any:
    """With the trace that the script's `map` has made."""
    results = stage.dataset._map_func.function(*structure.to_tensor_list(stage.source.element_spec, element))
    return structure.from_compatible_tensor_list(stage.dataset.element_spec, list(results))
