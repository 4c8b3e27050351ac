"""Every use of TensorFlow's private API. tests/tensorflow/test_surface.py pins each."""

import os
from collections.abc import Sequence
from typing import Any

from halay._importing import require

require("tensorflow", "halay.tensorflow")

import tensorflow as tf
from tensorflow.python.autograph.core import config
from tensorflow.python.eager import context, execute

# Holds the C API and XLA's foreign function interface.
LIBRARY = os.path.join(os.path.dirname(tf.__file__), "libtensorflow_framework.so.2")

# AutoGraph would rewrite every function of ours that a tf.function calls, which takes seconds and gains nothing.
config.CONVERSION_RULES += tuple(
    config.DoNotConvert(f"halay.{package}") for package in ("tensorflow", "keras", "_keras", "_api", "_runtime")
)


def run_eagerly(op_type: str, inputs: list[Any], attributes: dict[str, list[Any]], count: int) -> list[Any]:
    """What a generated op wrapper does, for attributes that are lists of dtypes."""
    flat = tuple(part for key, dtypes in attributes.items() for part in (key, [d.as_datatype_enum for d in dtypes]))
    outputs: list[Any] = execute.execute(op_type, count, inputs, flat, context.context())
    if execute.must_record_gradient():
        execute.record_gradient(op_type, inputs, flat, outputs)
    return outputs


def enclosing_graphs() -> list[Any]:
    """The graph being built, the one that it is a function or branch of, and so on."""
    graphs = [tf.compat.v1.get_default_graph()]
    while graphs[-1].building_function:
        graphs.append(graphs[-1].outer_graph)
    return graphs[:-1] if tf.compat.v1.executing_eagerly_outside_functions() else graphs


def keeps_program_order(graph: Any) -> bool:
    """Whether stateful ops run in the order in which they were made, as in a tf.function."""
    return getattr(graph, "experimental_acd_manager", None) is not None


def runs_unasked() -> bool:
    """Whether a stateful op that is made now will run although nothing fetches it."""
    return bool(tf.executing_eagerly()) or keeps_program_order(tf.compat.v1.get_default_graph())


def exempt_from_program_order(op: Any) -> None:
    if keeps_program_order(op.graph):
        op.graph.experimental_acd_manager.run_independently(op)


def is_compiling() -> bool:
    """Whether the graph being built is for XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def is_placed_on_cpu() -> bool:
    """Whether a `tf.device` block for the CPU surrounds the call of the function that is being traced."""
    return "CPU" in context.context().device_name


def call_stablehlo(text: str, inputs: Sequence[Any], dtypes: Sequence[Any], shapes: Sequence[Any]) -> list[Any]:
    from tensorflow.compiler.mlir.stablehlo import stablehlo
    from tensorflow.compiler.tf2xla.python import xla

    module = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version())
    return list(xla.call_module(inputs, version=9, module=module, Tout=dtypes, Sout=shapes, platforms=["CPU"]))


def create_op(graph: Any, op_type: str, inputs: list[Any], dtypes: list[Any], attributes: dict[str, Any]) -> Any:
    """What a generated op wrapper does in a graph. The public Graph.create_op skips the tape, and warns."""
    op = graph._create_op_internal(op_type, inputs, dtypes, attrs=attributes)
    if execute.must_record_gradient():
        execute.record_gradient(op_type, list(op.inputs), (), list(op.outputs))
    return op
