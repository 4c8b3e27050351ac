"""`--split-data`: each rank runs a tf.data pipeline's `map`s on its rows of a batch, and they exchange the results.

So every rank still gets the whole batch, and what follows is as under `--auto`.
"""

import collections
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.rows import own_share
from halay._auto.tensorflow import _compat
from halay._auto.tensorflow._compat import Stage
from halay._request import divide_rows

_ATTRIBUTE = "_halay_batches"
_PREFETCHED = 2
_is_installed = False
_samples: collections.Counter[str] = collections.Counter()
# A shuffle gives a new order each time, so its copy must last as long as it does.
_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _Parted(Exception):
    pass


def install() -> None:
    global _is_installed
    _is_installed = True
    wrap(_compat.DATASET_ITER, _iterate)
    wrap(_compat.NEXT, _next)
    wrap(_compat.NEXT_AS_OPTIONAL, _next_as_optional)


def _summary() -> str:
    if _samples:
        return f"tf.data: rank 0 loaded {_samples['own']:,} of {_samples['all']:,} samples."
    return (
        "Every rank loaded all of the data, as with --auto. For TensorFlow and Keras, --split-data needs a tf.data "
        "pipeline that loads in a map() before batch(), with no cache() or filter() between them."
    )


def note_use() -> None:
    """The report speaks of tf.data only to a script that computes with TensorFlow."""
    if _is_installed:
        ledger.remark(_summary)


def _iterate(original: Any, dataset: Any) -> Any:
    iterator = original(dataset)
    if tf.executing_eagerly() and lockstep.can_meet and _can_split(stages := _stages(dataset)):
        note_use()
        vars(iterator)[_ATTRIBUTE] = _Batches(_shared(stages))
    return iterator


class _Batches:
    """Stands in for an iterator's own pipeline, which does nothing until it is asked."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches, self.taken = batches, 0

    def take(self) -> Any:
        if not (tf.executing_eagerly() and lockstep.can_meet):
            raise _Parted
        batch = next(self._batches, None)
        self.taken += batch is not None
        return batch


def _take(iterator: Any) -> tuple[bool, Any]:
    """Whether the ranks have loaded the next batch together, and that batch, which is None at the end."""
    batches = vars(iterator).get(_ATTRIBUTE)
    if batches is None:
        return False, None
    try:
        return True, batches.take()
    except _Parted:
        _release(iterator)
        return False, None


def release_iterators(arguments: Iterable[Any]) -> None:
    """Of a tf.function. A trace that exists already would take its batches from the start of the own pipeline."""
    for argument in arguments if _is_installed else ():
        if isinstance(argument, tf.data.Iterator) and _ATTRIBUTE in vars(argument):
            _release(argument)


def _release(iterator: Any) -> None:
    taken = vars(iterator).pop(_ATTRIBUTE).taken
    with tf.init_scope():
        collections.deque(itertools.islice(iterator, taken), 0)
    if taken:
        ledger.remark("A tf.data iterator went on with its own pipeline. After a shuffle, that pass repeats samples.")


def _next(original: Any, iterator: Any) -> Any:
    is_shared, batch = _take(iterator)
    if is_shared and batch is None:
        raise tf.errors.OutOfRangeError(None, None, "End of sequence")
    return batch if is_shared else original(iterator)


def _next_as_optional(original: Any, iterator: Any) -> Any:
    is_shared, batch = _take(iterator)
    if not is_shared:
        return original(iterator)
    optional = tf.experimental.Optional
    if batch is None:
        return optional.empty(iterator.element_spec)
    return optional.from_value(batch)


def _stages(dataset: Any) -> list[Stage]:
    """From the last one back, to one batch and as far beyond it as is known."""
    stages: list[Stage] = []
    while (stage := _compat.last_stage(dataset)) and not (stage.kind == "batch" and _batch_among(stages) is not None):
        stages.append(stage)
        dataset = stage.source
    return stages


def _batch_among(stages: list[Stage]) -> int | None:
    return next((index for index, stage in enumerate(stages) if stage.kind == "batch"), None)


def _can_split(stages: list[Stage]) -> bool:
    if (index := _batch_among(stages)) is None:
        return False
    batch, source = stages[index], stages[-1].source
    specs = tf.nest.flatten([batch.dataset.element_spec, source.element_spec])
    return (
        batch.settings[0] >= lockstep.size
        and any(stage.kind == "map" for stage in stages[index:])
        and all(stage.kind != "shuffle" for stage in stages[:index])
        and all(type(spec) is tf.TensorSpec and spec.dtype not in (tf.variant, tf.resource) for spec in specs)
    )


def _shared(stages: list[Stage]) -> Iterator[Any]:
    """What follows the batch is done here, on whole batches. A shuffle moves on at once, as with any new iterator."""
    stage, *earlier = stages
    if stage.kind == "batch":
        if stage.dataset not in _copies:
            _copies[stage.dataset] = _own_rows(stage.settings[0], earlier)
        with lockstep.apart():
            return _exchanged(stage, _copies[stage.dataset].as_numpy_iterator())
    batches, count = _shared(earlier), stage.settings[0] if stage.settings else 0
    if stage.kind == "map":
        return (_compat.apply_map(stage, batch) for batch in batches)
    if stage.kind == "repeat":
        return _repeated(batches, earlier, count)
    if stage.kind == "take" and count >= 0:
        return itertools.islice(batches, count)
    if stage.kind == "skip":
        return itertools.islice(batches, count, None) if count >= 0 else iter(())
    return batches


def _repeated(batches: Iterator[Any], stages: list[Stage], count: int) -> Iterator[Any]:
    for index in itertools.count() if count < 0 else range(count):
        batches = _shared(stages) if index else batches
        if (first := next(batches, None)) is None:
            return
        yield from itertools.chain([first], batches)


def _exchanged(batch: Stage, own: Iterator[Any]) -> Iterator[Any]:
    size, drops_remainder = batch.settings
    while True:
        with ledger.sharing(lockstep.size):
            mine = next(own, None)
        notes = lockstep.meet("the next batch of a tf.data pipeline", mine)
        if notes is None:
            raise _Parted
        parts = [note for note in notes if note is not None]
        counts = [0 if note is None else len(note[0]) for note in notes]
        if len({int(digests[0]) for digests, _ in parts}) > 1 or counts != divide_rows(sum(counts), len(counts)):
            lockstep.disband("the ranks' tf.data pipelines give their samples in different orders")
            raise _Parted
        if not parts or (drops_remainder and sum(counts) < size):
            return
        _samples.update(own=counts[0], all=sum(counts))
        columns = zip(*(tf.nest.flatten(rows) for _, rows in parts), strict=True)
        specs = batch.dataset.element_spec
        joined = [_interleave(column, spec) for column, spec in zip(columns, tf.nest.flatten(specs), strict=True)]
        yield tf.nest.pack_sequence_as(specs, joined)


def _interleave(parts: tuple[np.ndarray, ...], spec: Any) -> Any:
    whole = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
    for rank, part in enumerate(parts):
        whole[rank :: lockstep.size] = part
    return tf.convert_to_tensor(whole, spec.dtype)


def _own_rows(size: int, stages: list[Stage]) -> Any:
    """The maps move to the end, where only this rank's rows reach them. Each row has a digest of earlier batches."""
    dataset = stages[-1].source
    for stage in reversed(stages):
        if stage.kind in ("shuffle", "repeat", "take", "skip"):
            if stage.dataset not in _copies:
                _copies[stage.dataset] = getattr(dataset, stage.kind)(*stage.settings)
            dataset = _copies[stage.dataset]

    def number(before: tuple[Any, Any, Any], element: Any) -> Any:
        index, running, digest = before
        digest = tf.where(index % size == 0, running, digest)
        for tensor in (running, *tf.nest.flatten(element)):
            mixed = tf.bitcast(tf.fingerprint(tf.reshape(tensor, [1, -1]))[0], tf.int64)
            running = tf.bitwise.bitwise_xor(mixed, tf.bitwise.right_shift(running, 1))
        return (index + 1, running, digest), (index, digest, element)

    def load(index: Any, digest: Any, element: Any) -> Any:
        for stage in maps:
            element = _compat.apply_map(stage, element)
        return digest, element

    maps = [stage for stage in reversed(stages) if stage.kind == "map"]
    rank, ranks = lockstep.rank, lockstep.size
    dataset = dataset.scan((np.int64(0),) * 3, number).filter(lambda index, *_: index % size % ranks == rank)
    # A map that the script runs on one thread may not be safe on several.
    threads = min(stage.settings[0] for stage in maps) if all(stage.settings for stage in maps) else None
    dataset = dataset.map(load, threads)
    return dataset.batch(own_share(size).own).prefetch(_PREFETCHED)
