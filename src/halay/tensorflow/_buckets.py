"""Chooses the gradients of a graph that leave for other hosts while its backward pass still runs.

Ranks may trace at different times, so they cannot confer. The plan rests only on what is the same in all their graphs:
the variables' order and shapes, and which of them have dense gradients. Eager code and XLA follow it too, without
overlap, as one rank may run a step eagerly while the others run a graph: a newcomer's first, or one being debugged.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from halay._api import bucket_log
from halay._api.bucket_log import LoggedBucket
from halay._config import BUCKET_LIMIT_VARIABLE, NO_BUCKET_LIMIT, read_bucket_limit
from halay._plan.buckets import divide
from halay._runtime import membership
from halay._runtime.process_sets import ProcessSet, engine_of


def plan_buckets(
    grads: Mapping[str, Any], variables: Mapping[str, Any], process_set: ProcessSet
) -> list[tuple[list[str], str]]:
    """The names of each bucket's gradients, and the words for it in an error."""
    if not _may_span_hosts(process_set):
        return []
    sizes = {name: _size(grad, variables[name]) for name, grad in grads.items()}
    # Layers list their variables in the order of the forward pass.
    names = [name for name in reversed(sizes) if sizes[name]]
    limit = read_bucket_limit()
    buckets = [[names[i] for i in b] for b in divide([sizes[name] for name in names], [0] * len(names), limit)]
    bucket_log.log_plan([LoggedBucket(sum(sizes[name] for name in bucket), bucket) for bucket in buckets])
    setting = f"{BUCKET_LIMIT_VARIABLE} {'not set' if limit == NO_BUCKET_LIMIT else f'at {limit}'}"
    return [
        (bucket, f"bucket {number} of {len(buckets)} of a step's gradients ({setting})")
        for number, bucket in enumerate(buckets, 1)
    ]


def _may_span_hosts(process_set: ProcessSet) -> bool:
    """In an elastic job, a graph must fit those of workers that come later, on any number of hosts."""
    return membership.of_this_process() is not None or engine_of(process_set).members.spans_hosts


def _size(grad: Any, variable: Any) -> int:
    """0 for one that cannot go in a bucket. A tensor's shape may be known in one rank's trace and not in another's."""
    if isinstance(grad, tf.IndexedSlices) or not hasattr(type(variable), "assign"):
        return 0
    return int((tf.TensorShape(variable.shape).num_elements() or 0) * grad.dtype.size)
