"""Decides on JAX and PyTorch whether a step of `fit`, `evaluate` or `predict` is split. The ranks meet before each."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from halay._auto.keras import passes
from halay._auto.keras.passes import Backend, Forward, Pass
from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.rows import Share, own_share
from halay._config import Mode

_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
_CHECKSUM_TOLERANCE = 2e-5
# For the report's estimate: a core's multiplications a second, and what a step costs whatever its rows.
_SPEED, _SECONDS_A_STEP, _SECONDS_A_WEIGHT = 2.5e10, 2e-3, 8e-9


class Plan(NamedTuple):
    # For each loss of the model's own, whether it is a mean over the rows or else a sum.
    are_means: list[bool]
    gain: float


class _Trial(NamedTuple):
    outputs: list[Any]
    others: list[Any]
    losses: list[Any]
    moments: list[Any]
    multiplications: float


def install(mode: Mode) -> None:
    def add_weight(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        ledger.remark(
            f"On the {keras.backend.backend()} back end only Keras's own steps of fit, evaluate and predict are split."
            + " Every rank loads all of their data, as with --auto." * (mode is Mode.SPLIT_DATA)
        )
        return original(*args, **kwargs)

    passes.install()
    wrap((keras.Layer, "add_weight"), add_weight)


def name_of(model: Any) -> str:
    return f"{type(model).__name__} '{model.name}'"


class Steps:
    """Those of one kind, of one model."""

    def __init__(self, backend: Backend, model: Any, is_training: bool) -> None:
        self._backend, self._name, self._is_training = backend, name_of(model), is_training
        self._verdicts: dict[Hashable, Plan | str] = {}
        self._turns = itertools.count()

    def decide(
        self, forward: Forward, trainable: Sequence[Any], others: Sequence[Any], x: Any, rest: Any
    ) -> Plan | None:
        """`rest` is whatever else must be the same on all ranks, such as the labels."""
        if not (rows := passes.count_rows(x)):
            ledger.note_unsplit(self._name, "its inputs are not dense tensors of one length")
            return None
        with ledger.checking():
            # What makes ranks drift apart moves all weights, so after the first step they take turns.
            turn, weights = next(self._turns), [*trainable, *others]
            weights = [weights[turn % len(weights)]] if turn and weights else weights
            note = _checksums([x, rest]), _checksums(weights)
        if (notes := lockstep.meet(f"a step of {self._name}", note)) is None:
            return None
        for index, what in enumerate(("the ranks have different batches for {}", "the ranks' weights of {} differ")):
            if not all(_agree(notes[0][index], other[index]) for other in notes):
                lockstep.disband(what.format(self._name))
                return None
        if rows < lockstep.size:
            ledger.remark("Every rank computed the batches that had fewer rows than there are ranks.")
            return None
        if (key := (rows, len(trainable))) not in self._verdicts:
            with ledger.checking():
                self._verdicts[key] = self._check(forward, own_share(rows), trainable, others, x)
        verdict = self._verdicts[key]
        if isinstance(verdict, str):
            if not lockstep.is_alone:
                ledger.note_unsplit(self._name, verdict)
            return None
        ledger.note_split(self._name)
        return verdict

    def _check(self, forward: Forward, share: Share, *arguments: Any) -> Plan | str:
        """Each rank runs all rows and then its own, with the moments of all. Then they compare."""
        try:
            with lockstep.apart():
                both = self._backend.try_out(lambda *args: self._both_ways(forward, share, *args), *arguments)
            whole, own = tree.map_structure(_numbers, both)
            note = (_compare(whole, own, share, self._tolerance(both[0])), share.fraction, own.losses, own.moments)
        except Exception as error:
            first_line = next(iter(str(error).splitlines()), "")
            note = (f"it fails on a part of a batch ({type(error).__name__}: {first_line[:120]})", 0, [], [])
        if (notes := lockstep.meet(f"a check of {self._name}", note)) is None:
            return "the ranks have parted"
        if reason := next((each[0] for each in notes if each[0]), ""):
            return reason
        verdict = self._conclude(whole, notes, share, arguments[0], self._tolerance(both[0]))
        # Rounding could tip the ranks different ways.
        verdicts = lockstep.meet(f"the end of a check of {self._name}", verdict)
        return "the ranks have parted" if verdicts is None else verdicts[0]

    def _conclude(self, whole: _Trial, notes: list[Any], share: Share, trainable: Any, tolerance: float) -> Plan | str:
        _, fractions, losses, moments = zip(*notes, strict=True)
        for (mean, variance, _), *parts in zip(whole.moments, *moments, strict=True):
            weight = max(1, sum(weight for *_, weight in parts))
            pooled = sum((spread + (centre - mean) ** 2) * count for centre, spread, count in parts) / weight
            if not _are_close(variance, pooled, tolerance):
                return "it takes moments over something other than the rows"
        are_means = []
        for loss, *parts in zip(whole.losses, *losses, strict=True):
            mean = sum(part * fraction for part, fraction in zip(parts, fractions, strict=True))
            is_mean = _are_close(loss, mean, tolerance)
            if is_mean == _are_close(loss, sum(parts), tolerance):
                return "it adds a loss that is not clearly a mean or a sum over the rows"
            are_means.append(is_mean)
        work = float(whole.multiplications) * (3 if self._is_training else 1) / _SPEED
        fixed = _SECONDS_A_STEP + self._is_training * _SECONDS_A_WEIGHT * sum(math.prod(w.shape) for w in trainable)
        return Plan(are_means, (fixed + work) / (fixed + work * share.fraction))

    def _both_ways(self, forward: Forward, share: Share, trainable: Any, others: Any, x: Any) -> list[_Trial]:
        # Rows may mix behind weights that are still zero.
        trainable = [_nudged(weight) for weight in trainable]
        trials: list[_Trial] = []
        for each in (Share(share.rows, 0, share.rows), share):
            seen: list[Any] = []

            def widen(*moments: Any, seen: list[Any] = seen) -> Any:
                seen.append(moments)
                return (trials[0].moments if trials else seen)[len(seen) - 1][:2]

            trial = Pass(self._backend, each, widen)
            with self._backend.keeping_random_state():
                outputs, after, losses = trial.run(forward, trainable, others, x)
            tensors = [output for output in tree.flatten(outputs) if output is not None]
            trials.append(_Trial(tensors, list(after), list(losses), seen, float(trial.multiplications)))
        return trials

    def _tolerance(self, trial: _Trial) -> float:
        dtypes = {keras.backend.standardize_dtype(output.dtype) for output in trial.outputs}
        return max(_TOLERANCES.get(dtype, 0) for dtype in (*dtypes, keras.config.dtype_policy().compute_dtype))


def _compare(whole: _Trial, own: _Trial, share: Share, tolerance: float) -> str:
    if any(output.shape[:1] != (share.rows,) for output in whole.outputs):
        return "one of its outputs has no row for each row of the batch"
    pairs = zip(whole.outputs, own.outputs, strict=True)
    lengths = {(len(trial.losses), len(trial.moments)) for trial in (whole, own)}
    if len(lengths) > 1 or not all(_are_close(share.take(one), other, tolerance) for one, other in pairs):
        return "its result for a row depends on the other rows"
    if not all(_are_close(*pair, tolerance) for pair in zip(whole.others, own.others, strict=True)):
        return "it updates a variable from its rows, as a metric does"
    return ""


def _nudged(weight: Any) -> Any:
    return weight + ops.cast(
        0.01 * ops.sin(ops.reshape(ops.arange(math.prod(weight.shape)) + 1.0, weight.shape)), weight.dtype
    )


def _numbers(tensor: Any) -> Any:
    return np.asarray(ops.convert_to_numpy(tensor) if ops.is_tensor(tensor) else tensor).astype(np.float64)


def _are_close(expected: Any, found: Any, tolerance: float) -> bool:
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.shape(expected) == np.shape(found) and np.allclose(expected, found, 0, tolerance * scale)


def _checksums(structure: Any) -> list[tuple[tuple[int, ...], float, float]]:
    """For each tensor its shape, a sum that depends on the order, and the scale of that sum's rounding."""
    found = []
    for leaf in tree.flatten(structure):
        if leaf is not None:
            values = _numbers(leaf)
            matrix = values.reshape(len(values), -1) if values.ndim and values.size else values.reshape(1, -1)
            total = np.cos(np.arange(len(matrix))) @ (matrix @ np.cos(np.arange(matrix.shape[1]))) + matrix.sum()
            found.append((values.shape, float(total), float(np.linalg.norm(matrix))))
    return found


def _agree(ones: list[Any], others: list[Any]) -> bool:
    return len(ones) == len(others) and all(
        one[0] == other[0] and np.allclose(one[1], other[1], 0, _CHECKSUM_TOLERANCE * np.nan_to_num(one[2]), True)
        for one, other in zip(ones, others, strict=True)
    )
