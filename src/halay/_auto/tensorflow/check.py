"""Finds out whether a model can be split by rows: it runs a few rows at once, then in two parts, and compares.

The check has a thread of its own, which no tape, graph or call of the script's surrounds. It assigns to no variable
and takes nothing from the script's random streams.
"""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from halay._auto.generators import PythonGenerators
from halay._auto.tensorflow import _compat, samples
from halay._auto.tensorflow.calls import Call, Result
from halay._auto.tensorflow.cost import Cost
from halay._auto.tensorflow.samples import PARTS, ROWS, are_close
from halay._auto.tensorflow.state import NotYet, Unsplittable, state

_MIXES = "its result for a row depends on the other rows"


@dataclasses.dataclass
class Plan:
    """What the check has learnt."""

    # For a kind of draw and its number of dimensions: the axis of the rows, or None if all rows share the numbers.
    draws: dict[tuple[str, int], int | None] = dataclasses.field(default_factory=dict)
    has_moments: bool = False
    # For each of `add_loss`'s terms, whether it is a mean over the rows or else a sum.
    are_means: list[bool] = dataclasses.field(default_factory=list)
    weights: list[Any] = dataclasses.field(default_factory=list)
    cost: Cost = dataclasses.field(default_factory=Cost)


class Trial:
    """A pass of the check. One on a part takes the random numbers and moments of the one on all rows."""

    inlines = is_dry = True

    def __init__(self, plan: Plan, may_build: bool, whole: "Trial | None" = None, part: slice = slice(0, ROWS)) -> None:
        self.plan, self.may_build, self._whole, self.part = plan, may_build, whole, part
        self.drawn: list[Any] = []
        self.seen_moments: list[tuple[Any, Any, Any]] = []
        self.assigned: list[Any] = []

    def draw(self, kind: str, shape: Any, make: Any) -> Any:
        if self._whole is None:
            self.drawn.append(make(shape))
            return self.drawn[-1]
        if len(self.drawn) == len(self._whole.drawn):
            raise Unsplittable("how often it draws random numbers depends on the rows")
        self.drawn.append(numbers := self._whole.drawn[len(self.drawn)])
        lengths, count = np.asarray(shape).tolist(), self.part.stop - self.part.start
        axes = [axis for axis, length in enumerate(lengths) if numbers.shape[axis : axis + 1] != [length]]
        axis = axes[0] if axes else None
        is_by_rows = axis is None or (len(axes) == 1 and numbers.shape[axis] * count == lengths[axis] * ROWS)
        if not is_by_rows or self.plan.draws.setdefault((kind, len(lengths)), axis) != axis:
            raise Unsplittable("its random numbers cannot be told apart by row")
        if axis is None:
            return numbers
        first = self.part.start * lengths[axis] // count
        return numbers[(*[slice(None)] * axis, slice(first, first + lengths[axis]))]

    def moments(self, mean: Any, variance: Any, weight: Any) -> tuple[Any, Any, Any]:
        self.plan.has_moments = True
        self.seen_moments.append((tf.stop_gradient(mean), tf.stop_gradient(variance), tf.cast(weight, tf.float64)))
        return (self._whole or self).seen_moments[len(self.seen_moments) - 1]


class _Outcome(NamedTuple):
    trial: Trial
    result: Result
    tape: Any
    inputs: list[Any]


def check(call: Call, may_build: bool) -> Plan:
    """Raises Unsplittable or NotYet. `may_build` allows for layers that the model makes anew in each call."""
    call.require_rows()
    needs_trace = not tf.executing_eagerly() and call.rows is not None and bool(call.own_members())
    checker = _Checker(call, may_build)
    with concurrent.futures.ThreadPoolExecutor(1, "halay-check") as thread:
        return thread.submit(checker.run, samples.choose(call), needs_trace).result()


class _Checker:
    def __init__(self, call: Call, may_build: bool) -> None:
        self._call, self._may_build = call, may_build
        self._surroundings = call.surroundings()
        self._status = _compat.autograph_status()
        self._plan = Plan()

    def run(self, candidates: Iterator[list[Any]], needs_trace: bool) -> Plan:
        if not all(map(_has_value, self._call.weights())):
            raise NotYet
        streams = PythonGenerators()
        with samples.full_precision(), tf.variable_creator_scope(_create_nothing):
            whole = self._first_pass(candidates)
            try:
                self._compare(whole)
                if needs_trace:
                    self._trace(whole.inputs)
            except Exception as error:
                raise Unsplittable(f"it fails on a part of a batch ({_brief(error)})") from None
            except Unsplittable:
                if self._is_repeatable(whole):
                    raise
                # Not in any other case: a loader's thread may be drawing from these streams.
                streams.restore()
                raise Unsplittable("it gives another result each time, as with NumPy's random numbers") from None
        return self._plan

    def _first_pass(self, candidates: Iterator[list[Any]]) -> _Outcome:
        failure = ""
        for inputs in candidates:
            self._plan = Plan()
            try:
                with _compat.watching_ops(self._plan.cost.count):
                    return self._pass(inputs, Trial(self._plan, self._may_build))
            except Exception as error:
                failure = failure or _brief(error)
        raise Unsplittable(f"it fails on a batch of {ROWS} rows ({failure})")

    def _pass(self, inputs: list[Any], trial: Trial) -> _Outcome:
        inputs = [x[trial.part] if rows else x for x, rows in zip(inputs, self._call.has_rows, strict=True)]
        with self._isolated(trial) as holders, tf.GradientTape(persistent=True) as tape:
            tape.watch(_floats(inputs))
            result = self._call.run(inputs)
        if holders:
            raise Unsplittable(f"it keeps a tensor in {holders[0]}")
        return _Outcome(trial, result, tape, inputs)

    @contextlib.contextmanager
    def _isolated(self, trial: Any) -> Iterator[list[str]]:
        with state.having(current=trial), self._surroundings(), self._call.attributes_kept() as holders:
            yield holders

    def _is_repeatable(self, whole: _Outcome) -> bool:
        again = self._pass(whole.inputs, Trial(Plan(), self._may_build, whole.trial)).result
        return all(are_close(*pair) for pair in zip(again.outputs, whole.result.outputs, strict=False))

    def _compare(self, whole: _Outcome) -> None:
        outputs = whole.result.outputs
        if not outputs or any(output.shape[:1] != [ROWS] for output in outputs):
            raise Unsplittable("one of its outputs has no row for each row of the batch")
        if any(output.dtype == tf.string for output in outputs) or not all(map(_is_plain, whole.result.constants)):
            raise Unsplittable("it returns something other than tensors of numbers")
        parts = [self._pass(whole.inputs, Trial(self._plan, self._may_build, whole.trial, part)) for part in PARTS]
        for trial, result, *_ in parts:
            if result.constants != whole.result.constants or len(trial.drawn) != len(whole.trial.drawn):
                raise Unsplittable(_MIXES)
            _require(_MIXES, [output[trial.part] for output in outputs], result.outputs, outputs)
            _require("it updates a variable from its rows, as a metric does", whole.trial.assigned, trial.assigned)
        for own, *theirs in zip(*(each.trial.seen_moments for each in (whole, *parts)), strict=True):
            _require("it takes moments over something other than the rows", own[:2], samples.pooled(theirs), own[:2], 1)
        losses = zip(*(each.result.losses for each in (whole, *parts)), strict=True)
        self._plan.are_means = [_is_mean(own, theirs) for own, *theirs in losses]
        watched = {id(weight): weight for weight in (*self._call.weights(), *whole.tape.watched_variables())}
        self._plan.weights = [weight for weight in watched.values() if weight.dtype.is_floating]
        self._plan.cost.weights = sum(weight.shape.num_elements() or 0 for weight in whole.tape.watched_variables())
        self._compare_gradients(whole, parts)

    def _compare_gradients(self, whole: _Outcome, parts: list[_Outcome]) -> None:
        """They also show rows that mix behind weights which are still zero."""
        variables = whole.tape.watched_variables()
        upstream = [samples.noise(output.shape, output.dtype) for output in _floats(whole.result.outputs)]

        def gradients(outcome: _Outcome) -> list[Any]:
            part, losses = outcome.trial.part, outcome.result.losses
            shares = [(part.stop - part.start) / ROWS if is_mean else 1.0 for is_mean in self._plan.are_means]
            seeds = [each[part] for each in upstream]
            seeds += [tf.ones_like(loss) * share for loss, share in zip(losses, shares, strict=True)]
            with state.having(current=outcome.trial):
                return list(outcome.tape.gradient(_floats(outcome.result.outputs) + losses, variables, seeds))

        if not (variables and upstream):
            return
        try:
            expected = gradients(whole)
        except (LookupError, tf.errors.OpError):
            return  # The script cannot take this gradient either.
        found = [samples.total(each) for each in zip(*map(gradients, parts), strict=True)]
        expected = [samples.total([each]) for each in expected]
        largest = max(map(samples.magnitude, expected))
        for one, other in zip(expected, found, strict=True):
            if not are_close(one, other, samples.magnitude(one) + largest / 100, is_gradient=True):
                raise Unsplittable("its gradient for a row depends on the other rows")

    def _trace(self, inputs: list[Any]) -> None:
        """A rank's graph does not know how many rows it will get, and the script's code may need to."""
        specs = [
            tf.TensorSpec([None, *x.shape[1:]], x.dtype) if rows and tf.is_tensor(x) else None
            for x, rows in zip(self._call.inputs, self._call.has_rows, strict=True)
        ]

        def run(*tensors: Any) -> None:
            given = iter(tensors)
            with self._isolated(_Tracing()):
                self._call.run([x if spec is None else next(given) for x, spec in zip(inputs, specs, strict=True)])

        try:
            with self._status:
                tf.compat.v1.wrap_function(run, [spec for spec in specs if spec is not None])
        except Exception as error:
            raise Unsplittable(
                f"it needs to know the size of the batch when its graph is built ({_brief(error)}). "
                "`tf.shape(x)[0]` in place of `x.shape[0]` may help"
            ) from None


class _Tracing:
    inlines = may_build = True
    is_dry = False  # The graph never runs.

    def draw(self, kind: str, shape: Any, make: Any) -> Any:
        return make(shape)

    def moments(self, mean: Any, variance: Any, weight: Any) -> tuple[Any, Any, Any]:
        return mean, variance, tf.cast(weight, tf.float64)


def _require(reason: str, expected: Any, found: Any, scales: Any = None, common: float = 0) -> None:
    """Each pair may differ by the rounding of its scale, and of `common` times the largest scale."""
    sizes = [samples.magnitude(each) for each in (expected if scales is None else scales)]
    floor = common * max(sizes, default=0)
    if len(expected) != len(found) or not all(
        are_close(one, other, size + floor) for one, other, size in zip(expected, found, sizes, strict=True)
    ):
        raise Unsplittable(reason)


def _is_mean(whole: Any, parts: list[Any]) -> bool:
    mean = sum(loss * ((part.stop - part.start) / ROWS) for loss, part in zip(parts, PARTS, strict=True))
    is_mean, is_sum = are_close(whole, mean), are_close(whole, sum(parts))
    if is_mean == is_sum:
        raise Unsplittable("it adds a loss that is not clearly a mean or a sum over the rows")
    return is_mean


def _has_value(variable: Any) -> bool:
    """One that the trace under way has made gets its value afterwards, and the function is then traced again."""
    return bool(tf.raw_ops.VarIsInitializedOp(resource=variable.handle))


def _create_nothing(*args: Any, **kwargs: Any) -> Any:
    raise NotYet


def _floats(tensors: list[Any]) -> list[Any]:
    return [tensor for tensor in tensors if isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating]


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _brief(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").splitlines()]
    first = next((line for line in lines if line and not line.startswith("Exception encountered")), "")
    return f"{type(error).__name__}: {first[:120]}".rstrip(".: ")
