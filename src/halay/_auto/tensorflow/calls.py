"""A call of a model, as a function from a list of tensors to a list of tensors."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from halay._auto.reachable import Containers
from halay._auto.tensorflow._compat import as_tf_variable, is_tracking_attribute
from halay._auto.tensorflow.state import Unsplittable

_LIBRARIES = ("keras.", "tf_keras.", "tensorflow.")
_MISSING = object()


class Result(NamedTuple):
    outputs: list[Any]
    # What `add_loss` was given.
    losses: list[Any]
    # Takes the whole batch's outputs and losses, and gives what the call returns.
    finish: Callable[[Sequence[Any], Sequence[Any]], Any]
    # What it returns beside tensors.
    constants: list[Any]


class Call:
    """This class serves a tf.Module. Keras's add masks, losses, and what a call inherits from the one around it."""

    def __init__(self, model: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.model, self.function = model, function
        self.arguments = (args, kwargs)
        self._leaves = tf.nest.flatten(self.arguments)
        self._positions = [index for index, leaf in enumerate(self._leaves) if is_array(leaf)]
        self.inputs = self._with_masks([self._leaves[index] for index in self._positions])

    @property
    def name(self) -> str:
        return type(self.model).__name__

    def members(self) -> list[Any]:
        return [self.model, *self._found("submodules")]

    def weights(self) -> list[Any]:
        """As tf.Variables."""
        return [weight for weight in map(as_tf_variable, self._found("variables")) if weight is not None]

    def _found(self, name: str) -> Sequence[Any]:
        """TensorFlow cannot search every attribute. Such a module passes for one without weights."""
        with contextlib.suppress(ValueError):
            return list(getattr(self.model, name))
        return []

    def mode(self) -> Hashable:
        """Switches such as `self.training`, which may choose another computation."""
        return tuple(
            value
            for member in self.own_members()
            for name, value in vars(member).items()
            if isinstance(value, bool) and not name.startswith("_")
        )

    def mask_of(self, tensor: Any) -> Any:
        return None

    def set_mask(self, tensor: Any, mask: Any) -> None:
        """Only what has masks needs to set them."""

    def loss_lists(self) -> list[list[Any]]:
        return []

    def surroundings(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """A way to make the call again later or in another thread, as it would be made here and now."""
        return contextlib.nullcontext

    def own_members(self) -> list[Any]:
        """Those whose code is the script's."""
        return [member for member in self.members() if not type(member).__module__.startswith(_LIBRARIES)]

    def is_worth_splitting(self) -> bool:
        """A model without a matrix costs less to compute than to gather."""
        return any((weight.shape.rank or 0) > 1 for weight in self.weights())

    def run_whole(self) -> Any:
        args, kwargs = self.arguments
        return self.function(*args, **kwargs)

    @functools.cached_property
    def has_rows(self) -> list[bool]:
        """For each input, whether it is as long as the first. The check finds out if that is a coincidence."""
        lengths = [x.shape[0] if _rank(x) else -1 for x in self.inputs]
        first = next((length for length in lengths if length != -1), -1)
        return [length != -1 and length in (first, None) for length in lengths]

    @property
    def rows(self) -> int | None:
        """None where only the running graph knows."""
        length: int | None = self.inputs[self.has_rows.index(True)].shape[0]
        return length

    def signature(self) -> tuple[Any, ...]:
        """Calls with the same one share a check. Lengths and numbers may change with every step, and are left out."""
        others = [leaf for leaf in self._leaves if not is_array(leaf)]
        return (
            tuple((_rank(x), str(x.dtype), rows) for x, rows in zip(self.inputs, self.has_rows, strict=True)),
            tuple(leaf if isinstance(leaf, bool | str) else type(leaf) for leaf in others),
            tuple(self.arguments[1]),
            self.mode(),
            tf.executing_eagerly(),
        )

    def require_rows(self) -> None:
        if any(tf.is_tensor(leaf) and not is_array(leaf) for leaf in self._leaves):
            raise Unsplittable("it takes a ragged or sparse tensor")
        if any(x.dtype.kind in "OSU" if isinstance(x, np.ndarray) else x.dtype == tf.string for x in self.inputs):
            raise Unsplittable("it takes strings")
        if any(_rank(x) is None for x in self.inputs):
            raise Unsplittable("the number of an input's dimensions is not known when the graph is built")
        if not any(self.has_rows):
            raise Unsplittable("it takes no tensor that has rows")

    def run(self, inputs: Sequence[Any]) -> Result:
        """With these in place of `self.inputs`. The losses are taken back from the model, until `finish`."""
        arrays = [self._leaves[index] for index in self._positions]
        args, kwargs = _replace(self.arguments, self._positions, self._attach_masks(arrays, inputs))
        lists = self.loss_lists()
        earlier = {id(loss): loss for losses in lists for loss in losses}
        try:
            returned = self.function(*args, **kwargs)
        finally:
            lists = self.loss_lists()
            added = [(losses, loss) for losses in lists for loss in losses if id(loss) not in earlier]
            for losses in lists:
                if losses:
                    losses[:] = [loss for loss in losses if id(loss) in earlier]
        leaves = tf.nest.flatten(returned)
        positions = [index for index, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)]
        tensors = [leaves[index] for index in positions]

        def finish(outputs: Sequence[Any], losses: Sequence[Any]) -> Any:
            for (owner, _), loss in zip(added, losses, strict=True):
                owner.append(loss)
            return _replace(returned, positions, self._attach_masks(tensors, outputs))

        constants = [leaf for leaf in leaves if not isinstance(leaf, tf.Tensor)]
        return Result(self._with_masks(tensors), [loss for _, loss in added], finish, constants)

    def _with_masks(self, tensors: list[Any]) -> list[Any]:
        return tensors + [mask for mask in map(self.mask_of, tensors) if mask is not None]

    def _attach_masks(self, originals: list[Any], tensors_and_masks: Sequence[Any]) -> list[Any]:
        tensors, masks = list(tensors_and_masks[: len(originals)]), list(tensors_and_masks[len(originals) :])
        for original, tensor in zip(originals, tensors, strict=True):
            if masks and self.mask_of(original) is not None:
                self.set_mask(tensor, masks.pop(0))
        return tensors

    @contextlib.contextmanager
    def attributes_kept(self) -> Iterator[list[str]]:
        """Undoes what a pass sets on the model. Gives the script's own attributes and variables that got tensors."""
        outside = Containers()
        for member in self.members():
            outside.note_variables(member)
        own = set(map(id, self.own_members()))
        before = [
            (member, {name: (value, _contents(value)) for name, value in vars(member).items()})
            for member in self.members()
        ]
        holders: list[str] = []
        try:
            yield holders
        finally:
            holders += outside.restore(lambda entry: any(isinstance(leaf, tf.Tensor) for leaf in _flat(entry)))
            for member, earlier in before:
                for name in vars(member).keys() - self.library_attributes:
                    value, contents = earlier.get(name, (_MISSING, None))
                    old, new = list(_flat(contents)), list(_flat(vars(member)[name]))
                    if is_tracking_attribute(name) or list(map(id, old)) == list(map(id, new)):
                        continue
                    has_tensor = any(isinstance(leaf, tf.Tensor) for leaf in new)
                    if id(member) in own and has_tensor:
                        holders.append(f"its attribute `{name}`")
                    if id(member) in own or has_tensor:
                        _restore(vars(member), name, value, contents)

    # Those that the framework keeps on every model, and that a check may change.
    library_attributes: frozenset[str] = frozenset()


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor | np.ndarray | tf.Variable)


def _rank(array: Any) -> int | None:
    rank: int | None = array.ndim if isinstance(array, np.ndarray) else array.shape.rank
    return rank


def _replace(structure: Any, positions: list[int], values: list[Any]) -> Any:
    leaves = tf.nest.flatten(structure)
    for position, value in zip(positions, values, strict=True):
        leaves[position] = value
    return tf.nest.pack_sequence_as(structure, leaves)


def _restore(attributes: dict[str, Any], name: str, value: Any, contents: Any) -> None:
    if value is _MISSING:
        del attributes[name]
    elif attributes[name] is not value:
        attributes[name] = value
    elif isinstance(value, list):
        value[:] = contents
    elif isinstance(value, dict):
        value.clear()
        value.update(contents)


def _contents(value: Any) -> Any:
    return list(value) if isinstance(value, list) else dict(value) if isinstance(value, dict) else value


def _flat(value: Any) -> Iterator[Any]:
    """Unlike tf.nest, this takes dicts whose keys have no order."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _flat(item)
    else:
        yield value
