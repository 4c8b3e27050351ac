"""A pytree in an elastic state. Its arrays are kept on the host, where no donation can reach them."""

import copy
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from halay._elastic.parts import Part, shape_misfit
from halay.jax import _compat


def holds_arrays(value: object) -> bool:
    try:
        return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))
    except (TypeError, ValueError):  # A dict whose keys cannot be sorted is no pytree.
        return False


class Tree(Part):
    """The attribute `name` of `owner`.

    A structure may hold functions, which jit compares by identity. So each process keeps the one that it began with,
    and only a structure that has changed since is in the snapshot.
    """

    def __init__(self, owner: object, name: str) -> None:
        self._owner = owner
        self._name = name
        paths, leaves, self._structure = self._flatten()
        found = dict(zip(paths, leaves, strict=True))
        self._first_shapes = {path: tuple(getattr(leaf, "shape", ())) for path, leaf in found.items()}
        self._devices = {path: x.sharding for path, x in found.items() if isinstance(x, jax.Array) and x.committed}

    def capture(self) -> Any:
        paths, leaves, structure = self._flatten()
        return {
            "first_shapes": self._first_shapes,
            "changed": None if structure == self._structure else [structure.unflatten(range(len(leaves)))],
            "leaves": [(path, *self._to_host(path, leaf)) for path, leaf in zip(paths, leaves, strict=True)],
        }

    def apply(self, snapshot: Any) -> None:
        structure = self._structure if snapshot["changed"] is None else jax.tree.structure(snapshot["changed"][0])
        setattr(self._owner, self._name, structure.unflatten([self._from_host(*leaf) for leaf in snapshot["leaves"]]))

    def misfit(self, snapshot: Any) -> str | None:
        return shape_misfit(self._first_shapes, snapshot["first_shapes"])

    def accumulators(self) -> list[Any]:
        """The gradients that an `optax.MultiStepsState` has added up."""
        return [np.asarray(leaf) for path, leaf in self._with_paths() if _is_accumulator(path)]

    def set_accumulators(self, remaining: Iterator[Any]) -> None:
        def replace(path: Any, leaf: Any) -> Any:
            if not _is_accumulator(path):
                return leaf
            return jax.device_put(next(remaining), self._devices.get(self._spell(path)))

        setattr(self._owner, self._name, jax.tree_util.tree_map_with_path(replace, getattr(self._owner, self._name)))

    def _with_paths(self) -> list[tuple[Any, Any]]:
        return jax.tree_util.tree_leaves_with_path(getattr(self._owner, self._name))

    def _flatten(self) -> tuple[list[str], list[Any], Any]:
        found, structure = jax.tree_util.tree_flatten_with_path(getattr(self._owner, self._name))
        return [self._spell(path) for path, _ in found], [leaf for _, leaf in found], structure

    def _spell(self, path: Any) -> str:
        return self._name + jax.tree_util.keystr(path)

    def _to_host(self, path: str, leaf: Any) -> tuple[str, Any]:
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"The state's {path} is a tracer. Assign to the state, and commit it, outside jit.")
        if not isinstance(leaf, jax.Array):
            return "value", copy.deepcopy(leaf)
        if leaf.is_deleted():
            raise ValueError(f"The state's {path} was donated. Assign the step's result to the state before a commit.")
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return "key", (np.array(jax.random.key_data(leaf)), str(jax.random.key_impl(leaf)))
        return "weak array" if jax.typeof(leaf).weak_type else "array", np.array(leaf)

    def _from_host(self, path: str, kind: str, saved: Any) -> Any:
        if kind == "value":
            return copy.deepcopy(saved)
        # A copy, as on the CPU JAX may take over an array's memory.
        array = jax.device_put(np.array(saved[0] if kind == "key" else saved), self._devices.get(path))
        if kind == "key":
            return jax.random.wrap_key_data(array, impl=saved[1])
        return _compat.weakly_typed(array) if kind == "weak array" else array


def _is_accumulator(path: Any) -> bool:
    return jax.tree_util.GetAttrKey("acc_grads") in path
