"""The collectives on pytrees. A tree travels as one call, in which each leaf is named by its path."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from halay._api.calls import Preparing
from halay._api.compression import Compressor, NoneCompressor
from halay._api.signatures import check_name, check_root, check_splits, choose_op
from halay._engine.engine import Engine
from halay._graphs.instruction import Action, instruct
from halay._request import Kind, ReduceOp
from halay._runtime.process_sets import ProcessSet, engine_of, global_process_set
from halay.jax import _transforms
from halay.jax._order import name_or_default, synchronize
from halay.jax._primitive import Plan, bind

_transforms.register()


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the ranks' pytrees combined element by element with `op`, which defaults to Average.

    Each input is first multiplied by `prescale_factor`, and the result by `postscale_factor`.
    """
    with _preparing(Action.ALLREDUCE, name, process_set):
        op = choose_op(op, average)
    return _reduce(Action.ALLREDUCE, tensor, name, compression, op, prescale_factor, postscale_factor, process_set)


def reducescatter(
    tensor: Any,
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Reduce as `allreduce` does, and return this rank's share of each leaf's rows.

    If the rows don't divide evenly, the first ranks get one more.
    """
    return _reduce(Action.REDUCESCATTER, tensor, name, compression, op, prescale_factor, postscale_factor, process_set)


def allgather(tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set) -> Any:
    """Return the ranks' leaves joined along the first dimension, which may differ between them in an eager call."""
    with _preparing(Action.ALLGATHER, name, process_set):
        leaves = _Leaves(tensor, Action.ALLGATHER)
        plan = leaves.plan(name, process_set)
    return leaves.rebuild(bind(plan, leaves.arrays)[:-1])


def broadcast(
    tensor: Any, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the root's pytree. `root_rank` is a rank of the job, not a position in the set."""
    with _preparing(Action.BROADCAST, name, process_set) as engine:
        leaves = _Leaves(tensor, Action.BROADCAST)
        plan = leaves.plan(name, process_set, root=check_root(root_rank, engine.members.ranks))
    return leaves.rebuild(bind(plan, leaves.arrays))


def alltoall(
    tensor: Any, splits: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Send `splits[i]` rows of each leaf to the set's i-th rank, and return the rows received, in rank order.

    Without `splits` the rows are divided evenly. With it, the call must be eager, and also returns the counts received.
    """
    with _preparing(Action.ALLTOALL, name, process_set):
        leaves = _Leaves(tensor, Action.ALLTOALL)
        plan = leaves.plan(name, process_set)
        rows = sorted({len(x) for x in leaves.arrays})
        if len(rows) != 1:
            raise ValueError(f"alltoall needs leaves with one number of rows, not {rows}. Make a call for each number.")
        if any(isinstance(count, jax.core.Tracer) for count in jax.tree.leaves(splits)):
            raise ValueError("alltoall cannot take splits under jit. Call it eagerly, or pad the parts to one length.")
        counts = tuple(check_splits(splits, rows[0], plan.size))
    *arrays, received = bind(plan, leaves.arrays, () if splits is None else counts)
    return leaves.rebuild(arrays) if splits is None else (leaves.rebuild(arrays), received)


def _reduce(
    action: Action,
    tree: Any,
    name: str | None,
    compression: Compressor,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Any:
    with _preparing(action, name, process_set):
        leaves = _Leaves(tree, action)
        plan = leaves.plan(name, process_set, op=op, prescale=prescale, postscale=postscale)
        compressed = [compression.compress(x) for x in leaves.arrays]
    results = bind(plan, [x for x, _ in compressed])
    return leaves.rebuild([compression.decompress(x, ctx) for x, (_, ctx) in zip(results, compressed, strict=True)])


@contextlib.contextmanager
def _preparing(action: Action, name: str | None, process_set: ProcessSet) -> Iterator[Engine]:
    """As `Preparing`, but the peers hear of an error only after the compiled calls that come before it."""
    check_name(name)
    engine = engine_of(process_set)
    try:
        yield engine
    except Exception:
        synchronize()
        with Preparing(Kind(action.value), name_or_default(name), process_set):
            raise


class _Leaves:
    """A pytree taken apart. Random keys travel as their bits."""

    def __init__(self, tree: Any, action: Action) -> None:
        found, self._structure = jax.tree_util.tree_flatten_with_path(tree)
        self._action = action
        self._names = tuple(jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in found)
        self._given = [self._check(name, leaf) for name, (_, leaf) in zip(self._names, found, strict=True)]
        self.arrays = [jax.random.key_data(x) if _is_key(x) else x for x in self._given]

    def plan(self, name: str | None, process_set: ProcessSet, **settings: Any) -> Plan:
        names = () if self._names == ("",) else self._names
        engine = engine_of(process_set)
        instruction = instruct(self._action, name_or_default(name), process_set, names=names, **settings)
        return Plan(instruction, engine.me, len(engine.members))

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        return jax.tree.unflatten(
            self._structure,
            (
                jax.random.wrap_key_data(x, impl=jax.random.key_impl(given)) if _is_key(given) else x
                for x, given in zip(arrays, self._given, strict=True)
            ),
        )

    def _check(self, name: str, leaf: Any) -> Any:
        subject = f'{self._action}: the leaf "{name}"' if name else f"{self._action}: the argument"
        try:
            array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
        except (TypeError, ValueError):
            raise TypeError(
                f"{subject} is a {type(leaf).__name__} that JAX cannot make an array of. "
                "For objects use allgather_object or broadcast_object."
            ) from None
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "iu" and leaf.dtype != array.dtype:
            limits = np.iinfo(array.dtype)
            if leaf.size and not limits.min <= leaf.min() <= leaf.max() <= limits.max:
                raise ValueError(f"{subject} does not fit {array.dtype}. Set jax_enable_x64, or use halay.numpy.")
        if _is_key(array) and self._action in (Action.ALLREDUCE, Action.REDUCESCATTER):
            raise TypeError(f"{subject} is a random key, which cannot be reduced. Leave it out, or broadcast it.")
        if not array.shape and self._action not in (Action.ALLREDUCE, Action.BROADCAST):
            raise ValueError(f"{subject} is 0-d, so it has no rows. Use reshape(1).")
        return array


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))
