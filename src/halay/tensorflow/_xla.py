"""A collective under jit_compile=True: a StableHLO module that holds one custom call."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from halay import _native
from halay._graphs import xla
from halay._graphs.instruction import Action, Instruction
from halay._runtime.process_sets import engine_of
from halay.tensorflow._compat import LIBRARY, call_stablehlo, is_placed_on_cpu

_ELEMENTS = {
    "bool": "i1",
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e5m2": "f8E5M2",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
}


def compile_collective(instruction: Instruction, inputs: list[Any], order: Any) -> list[Any]:
    if instruction.action in (Action.ALLREDUCE, Action.BROADCAST) and any(x.shape.rank is None for x in inputs):
        flat = [tf.reshape(x, [-1]) if x.shape.rank is None else x for x in inputs]
        outputs = compile_collective(instruction, flat, order)
        return [tf.reshape(output, tf.shape(x)) for output, x in zip(outputs, inputs, strict=True)]
    for tensor in inputs:
        if tensor.shape.rank is None or tensor.dtype.name not in _ELEMENTS:
            raise ValueError(
                f"Under jit_compile=True, {instruction.action} needs numbers with a known count of dimensions, not "
                f"{tensor.dtype.name} of shape {tensor.shape}. Cast it, or use tf.ensure_shape."
            )
    if tf.config.get_visible_devices("GPU") and not is_placed_on_cpu():
        raise NotImplementedError(
            f"On a GPU, {instruction.action} cannot be compiled with XLA. Move it out of the function that has "
            "jit_compile=True, or call that function inside `with tf.device('/cpu:0')`."
        )
    _register()
    operands = [*inputs, tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=order, dtype=tf.float32), [])]
    module = _Module(operands)
    _add_results(module, instruction, inputs)
    module.add_result(tf.float32, [])
    *outputs, token = call_stablehlo(module.text(instruction), operands, module.dtypes, module.shapes)
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=order, value=token)]):
        return [tf.identity(output) for output in outputs]


@functools.cache
def _register() -> None:
    _native.xla_register(LIBRARY, xla.TARGET)


def order_handle() -> Any:
    """A variable that every call reads and writes, as the graph being built sees it.

    XLA keeps no order but that of data, and a variable carries that through branches, loops and nested functions.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise NotImplementedError(
            "A collective cannot be compiled with XLA inside a session's graph. Leave it outside the function that "
            "has jit_compile=True."
        )
    return tf.compat.v1.get_default_graph().capture(_order_variable().handle)


@functools.cache
def _order_variable() -> Any:
    with tf.init_scope(), tf.device("/cpu:0"):
        return tf.Variable(0.0, trainable=False, name="halay_order")


def _add_results(module: "_Module", instruction: Instruction, inputs: list[Any]) -> None:
    action = instruction.action
    if action in (Action.ALLREDUCE, Action.BROADCAST):
        for index, tensor in enumerate(inputs):
            module.add_result(tensor.dtype, module.dimensions(index))
        return
    if action not in (Action.ALLGATHER, Action.ALLTOALL, Action.REDUCESCATTER):
        module.add_result(tf.int32, [])
        return
    engine = engine_of(instruction.process_set())
    size = len(engine.members)
    for index, tensor in enumerate(inputs[:1] if action is Action.ALLTOALL else inputs):
        shape = module.dimensions(index)
        if shape and action is Action.ALLGATHER:
            shape[0] = module.compute("multiply", shape[0], size)
        elif shape and action is Action.REDUCESCATTER:
            shape[0] = module.compute("divide", module.compute("add", shape[0], size - 1 - engine.me), size)
        module.add_result(tensor.dtype, shape)
    if action is not Action.REDUCESCATTER:
        module.add_result(tf.int32, [size] if action is Action.ALLTOALL else [len(inputs), size])


class _Module:
    """Writes the module. A dimension is a number, or the name of a value where it is known only when XLA compiles."""

    def __init__(self, operands: Sequence[Any]) -> None:
        self._operands = [operand.shape.as_list() for operand in operands]
        self._types = [_type(operand.dtype, operand.shape.as_list()) for operand in operands]
        self._lines: list[str] = []
        self._results: list[list[int | str]] = []
        self.dtypes: list[Any] = []
        self.shapes: list[list[int | None]] = []

    def dimensions(self, operand: int) -> list[int | str]:
        ask = f"stablehlo.get_dimension_size %a{operand}, dim = {{}} : ({self._types[operand]}) -> tensor<i32>"
        return [self._emit(ask.format(axis)) if n is None else n for axis, n in enumerate(self._operands[operand])]

    def compute(self, operation: str, left: int | str, right: int) -> int | str:
        if isinstance(left, int):
            return {"add": left + right, "multiply": left * right, "divide": left // max(right, 1)}[operation]
        return self._emit(f"stablehlo.{operation} {left}, {self._value(right)} : tensor<i32>")

    def add_result(self, dtype: Any, shape: list[int | str]) -> None:
        self._results.append(shape)
        self.dtypes.append(dtype)
        self.shapes.append([n if isinstance(n, int) else None for n in shape])

    def text(self, instruction: Instruction) -> str:
        names = [f"%a{index}" for index in range(len(self._types))]
        parameters = ", ".join(f"{name}: {kind}" for name, kind in zip(names, self._types, strict=True))
        types, extra = self._types, ""
        is_polymorphic = any("?" in kind for kind in types)
        if is_polymorphic:  # XLA fills in the results' shapes from further operands, and then drops those.
            positions = list(range(len(names), len(names) + len(self._results)))
            extra = f", indices_of_shape_operands = dense<{positions}> : tensor<{len(positions)}xi64>"
            names = names + [self._shape_value(shape) for shape in self._results]
            types = types + [f"tensor<{len(shape)}xi32>" for shape in self._results]
        results = ", ".join(map(_type, self.dtypes, self.shapes))
        returned = ", ".join(f"%r#{index}" for index in range(len(self.shapes)))
        escaped = "".join(f"\\{byte:02x}" for byte in instruction.encode())
        lines = "\n".join(self._lines)
        # A custom call on the CPU gets row-major operands unless it asks for others.
        return f"""module attributes {{jax.uses_shape_polymorphism = {str(is_polymorphic).lower()}}} {{
            func.func public @main({parameters}) -> ({results}) {{
                {lines}
                %r:{len(self.shapes)} = stablehlo.custom_call @{xla.TARGET}({", ".join(names)}) {{
                    api_version = 4 : i32, backend_config = {{instruction = "{escaped}"}}, has_side_effect = true{extra}
                }} : ({", ".join(types)}) -> ({results})
                return {returned} : {results}
            }}
        }}"""

    def _shape_value(self, shape: list[int | str]) -> str:
        if not shape:
            return self._emit("stablehlo.constant dense<> : tensor<0xi32>")
        parts = [self._emit(f"stablehlo.reshape {self._value(n)} : (tensor<i32>) -> tensor<1xi32>") for n in shape]
        kinds = f"({', '.join(['tensor<1xi32>'] * len(parts))}) -> tensor<{len(parts)}xi32>"
        return self._emit(f"stablehlo.concatenate {', '.join(parts)}, dim = 0 : {kinds}")

    def _value(self, number: int | str) -> str:
        return number if isinstance(number, str) else self._emit(f"stablehlo.constant dense<{number}> : tensor<i32>")

    def _emit(self, operation: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {operation}")
        return name


def _type(dtype: Any, shape: Sequence[int | None]) -> str:
    return f"tensor<{''.join('?x' if n is None else f'{n}x' for n in shape)}{_ELEMENTS[dtype.name]}>"
