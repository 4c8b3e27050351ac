"""The meetings before a split call and before a gradient. Graphs hold them too, and so decide anew in every run."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.rows import own_share
from halay._auto.tensorflow import checksums, cost

_DIFFERENT_BATCHES = (
    "the ranks have different batches for {}. The data may come in an order that differs between processes, or from "
    "random numbers that several threads draw"
)
_DIFFERENT_WEIGHTS = "the ranks' weights of {} differ. The script may depend on the clock or on the process"


@dataclasses.dataclass
class Run:
    """A call of an outermost tf.function."""

    function: Any
    may_split: bool = True
    has_split: bool = False
    # Whether a tape holds a split call whose gradient has not been taken.
    is_pending: bool = False
    # Why the ranks part when the call has returned. Until then they finish the gradients that they have begun.
    trouble: str = ""
    timing: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


@dataclasses.dataclass(eq=False)
class Site:
    """A model call that may be split: an eager one, or its place in a graph."""

    name: str
    seconds_a_row: float
    fixed_seconds: float
    is_taped: bool
    is_refused: bool = False

    def refuse(self, reason: str) -> None:
        """Its graph computes all rows on every rank."""
        self.is_refused = True
        ledger.note_unsplit(self.name, reason)

    def gain(self, rows: int, own_rows: int) -> float:
        return cost.gain(self.seconds_a_row, self.fixed_seconds, rows, own_rows)


# The main thread's. The executor's threads read it.
_run: Run | None = None


def set_run(run: Run | None) -> None:
    global _run
    _run = run


def before_call(site: Site, lengths: Any, inputs: Any, weights: Any) -> tuple[int, int]:
    """This rank's first row and its number of rows, which are all rows if the call is not split."""
    rows, run = int(lengths[0]), _run
    whole = (0, rows)
    if site.is_refused or lockstep.is_alone or (run and (run.trouble or not run.may_split)):
        return whole
    notes = lockstep.meet(f"a call of {site.name}", (lengths.tolist(), inputs, weights))
    if notes is None:
        return whole
    first, *others = notes
    if any(note[0] != first[0] or not checksums.agree(first[1], note[1]) for note in others):
        _part(_DIFFERENT_BATCHES.format(site.name), run)
        return whole
    if not all(checksums.agree(first[2], note[2]) for note in others):
        _part(_DIFFERENT_WEIGHTS.format(site.name), run)
        return whole
    if any(lengths != rows):
        ledger.note_unsplit(site.name, "its inputs differ in length")
        return whole
    if rows < lockstep.size:
        ledger.remark("Every rank computed the batches that had fewer rows than there are ranks.")
        return whole
    ledger.note_split(site.name)
    _, start, count = own_share(rows)
    if run:
        if not run.has_split:
            run.timing.enter_context(ledger.sharing(site.gain(rows, count)))
        run.has_split = True
        run.is_pending |= site.is_taped
    return start, count


def before_gradient(names: str) -> bool:
    """Whether the ranks compute it together."""
    run = _run
    if run and not run.has_split:
        return False
    is_together = not lockstep.is_alone and lockstep.meet(f"the gradient of {names}") is not None
    if run:
        if run.is_pending and not is_together:
            raise RuntimeError(
                f"The ranks took different branches inside one tf.function, between a call of {names} and its "
                "gradient, which rank 0 cannot finish alone. Make that branch the same in every process."
            )
        run.is_pending = False
    return is_together


def _part(reason: str, run: Run | None) -> None:
    if run and run.has_split:
        run.trouble = reason
    else:
        lockstep.disband(reason)


def in_graph(function: Any, inputs: list[Any], shape: list[int]) -> Any:
    """An op that gives the function's result as int32."""
    result = in_order(lambda: tf.numpy_function(lambda *args: np.int32(function(*args)), inputs, tf.int32))
    return tf.ensure_shape(result, shape)


def in_order(make: Any) -> Any:
    """A graph keeps the order of loops and nested calls only by the variables that they use. So these ops use one."""
    variable = _order_variable()
    with tf.control_dependencies([variable.read_value()]):
        results = make()
    with tf.control_dependencies(tf.nest.flatten(results)):
        variable.assign(0.0, read_value=False)
    return results


@functools.cache
def _order_variable() -> Any:
    """It is made in another thread, so that the function being traced doesn't take it for one of its own."""

    def make() -> Any:
        with tf.device("/cpu:0"):
            return tf.Variable(0.0, trainable=False, name="halay_auto_order")

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(make).result()
