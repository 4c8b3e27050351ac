"""Runs a call both ways, on the whole batch and split, and compares everything. Nothing of it remains afterwards."""

import contextlib
import gc
import io
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import halay.torch as hvd
from halay._auto.lockstep import lockstep
from halay._auto.rows import Share, own_share
from halay._auto.torch import axes, comparison, exchange, graph, trees
from halay._auto.torch._compat import is_compiled, is_ordinary, own_attributes, unobserved
from halay._auto.torch.axes import Obstacle
from halay._auto.torch.memory import Buffers, Generators, PythonState, buffers_of
from halay._auto.torch.plan import Call, Dims, Plan
from halay._auto.torch.policy import policy
from halay._auto.torch.rules import joint_batch_norm
from halay._auto.torch.tracing import Coupling, ShareWatcher, Trace, WholeWatcher
from halay._auto.torch.verdicts import agree, describe
from halay._diagnosis.presence import presence

_QUICK_SECONDS, _SLOW_SECONDS = 0.02, 0.1


class Inconclusive(Exception):
    """This batch allows no verdict, and the next one may."""


class _Mismatch(Obstacle):
    """Another idea of where the rows lie may do better."""


class _Outline(NamedTuple):
    """What every rank needs to know of the whole batch's run."""

    trace: Trace
    results: list[tuple[tuple[int, ...], tuple[int, ...]]]  # The shape and the layout of each.
    has_gradients: bool
    has_idle_weights: bool
    seconds: float


@dataclass
class _Effects:
    obstacle: str = ""
    written_buffers: list[int] = field(default_factory=list)


def find_plan(call: Call) -> Plan:
    """On every rank. All return the same kind of plan, or raise alike."""
    guesses = [(dims, call.count_rows(dims) or 0) for dims in call.guesses()]
    if not guesses:
        raise Obstacle("none of its arguments is a tensor with rows")
    if any(isinstance(value, Iterator) for module in call.modules for value in own_attributes(module)):
        raise Obstacle("it holds an iterator, which a check could not wind back")
    reasons = ["its batch has fewer rows than there are ranks"] * (guesses[0][1] < lockstep.size)
    trial, coupled = None, set()
    for dims, count in guesses:
        leading = next(dim for dim in dims if dim is not None)
        if count < lockstep.size or leading in coupled:
            continue
        if count in trees.lengths(call.arguments):
            reasons.append("an argument that is no tensor has an entry for each row")
            continue
        if trial is None and agree(_has_equal_rows(call, dims))[0]:
            raise Inconclusive  # Equal rows, as in a dummy batch, would hide that they are combined.
        if trial is None or trial.is_reduced:
            trial = _Trial(call, dims, count)
        try:
            return trial.find_plan(dims)
        except Obstacle as obstacle:
            reasons.append(str(obstacle))
            coupled |= {leading} if isinstance(obstacle, Coupling) else set()
    raise Obstacle(reasons[0])


def _has_equal_rows(call: Call, dims: Dims) -> bool:
    rows = [each.movedim(dim, 0) for each, dim in zip(call.tensors, dims, strict=True) if dim is not None]
    return all(bool((each == each[:1]).all()) for each in rows)


class _Trial:
    """Only rank 0 runs the whole batch, since the ranks of a host share its memory."""

    def __init__(self, call: Call, dims: Dims, count: int) -> None:
        self._call, self._tensors = call, call.tensors
        self._buffers = buffers_of(call.module)
        self._whole: comparison.Outcome | None = None
        self.is_reduced = False
        if policy.is_spread or (outline := self._run_whole()) == "out of memory":
            few, self.is_reduced = min(count, 2 * lockstep.size + 1), True
            pairs = zip(call.tensors, dims, strict=True)
            self._tensors = [each if dim is None else each.narrow(dim, 0, few) for each, dim in pairs]
            outline = self._run_whole()
        if outline is None:
            raise Inconclusive
        if isinstance(outline, str) and not self.is_reduced:
            raise Obstacle(outline)
        self._outline = outline

    def find_plan(self, dims: Dims) -> Plan:
        if isinstance(self._outline, str):
            raise Obstacle(self._outline)
        count = next(each.shape[dim] for each, dim in zip(self._tensors, dims, strict=True) if dim is not None)
        share, merged = own_share(count), set[str]()
        for inner in ((), ("results",), ("draws",), ("draws", "results")):
            if merged.issuperset(inner):
                try:
                    plan = Plan(dims, numbers=self._call.setting.numbers)
                    plan = self._run_share(plan, self._outline, share, inner, merged)
                    plan.gain = self._measure_gain(plan, self._outline.seconds, share)
                    return plan
                except _Mismatch as error:
                    mismatch = str(error)
        raise Obstacle(mismatch)

    def _run_whole(self) -> _Outline | str | None:
        """None if the call itself is at fault, which the script will learn by making it."""
        outline: _Outline | str | None = None
        if lockstep.is_leader or policy.is_spread:
            try:
                outline = self._observe_whole()
            except Obstacle as obstacle:
                outline = str(obstacle)
            except (torch.OutOfMemoryError, MemoryError):
                outline = "out of memory"
            except Exception as error:
                outline = describe(error) if self.is_reduced else None
        return hvd.broadcast_object(outline)

    def _observe_whole(self) -> _Outline:
        call, watcher, inputs = self._call, WholeWatcher(self._call.modules, self._buffers), self._inputs()
        args, kwargs = call.with_tensors(inputs)
        with self._undone((args, kwargs), watcher.undo) as effects:
            began = time.monotonic()
            results, others = trees.flatten(watcher.call(call.forward, args, kwargs))
            seconds = time.monotonic() - began
            self._whole = comparison.Outcome(results, others, self._buffers)
            has_gradients = not any(map(exchange.crosses_ranks, graph.nodes(results)))
            if has_gradients and not watcher.is_recomputed:
                self._whole.add_gradients(results, [*inputs, *call.module.parameters()])
        if effects.obstacle:
            raise Obstacle(effects.obstacle)
        if not all(map(is_ordinary, results)):
            raise Obstacle("it returns a tensor that is not dense")
        forms = [(tuple(result.shape), axes.layout_of(result)) for result in results]
        return _Outline(watcher.trace, forms, has_gradients, self._whole.has_idle_weights, seconds)

    def _run_share(self, plan: Plan, outline: _Outline, share: Share, inner: tuple[str, ...], merged: set[str]) -> Plan:
        call, inputs = self._call, self._inputs()
        watcher = ShareWatcher(call.modules, self._buffers, outline.trace, share, "draws" in inner)
        parts = [part.clone() for part in plan.take(inputs, share)]
        args, kwargs = call.with_tensors(parts)
        with self._undone((args, kwargs), watcher.undo) as effects:
            problem, is_coupled = "", False
            try:
                with joint_batch_norm(watcher.adopt):
                    results, others = trees.flatten(watcher.call(call.forward, args, kwargs))
                if len(results) != len(outline.results):
                    raise Obstacle("the number of its results depends on the rows")
                for result, (shape, layout) in zip(results, outline.results, strict=True):
                    axis = axes.find(shape, result.shape, share, "results" in inner, "its result")
                    plan.outputs.append((axis, layout))
                    merged.update(["results"] if axis and shape[axis.dim] != share.rows else [])
            except Exception as error:
                problem, is_coupled = describe(error), isinstance(error, Coupling)
            problems, are_coupled = zip(*agree((problem, is_coupled)), strict=True)
            _raise_first(problems, Coupling if any(are_coupled) else Obstacle)
            merged.update(["draws"] * watcher.has_merged_rows)
            results = plan.gather(results, share)
            outcome = comparison.Outcome(results, others, self._buffers)
            if outline.has_gradients:
                outcome.add_gradients(results, [*inputs, *call.module.parameters()], is_averaged=True)
            difference = self._whole.difference(outcome) if self._whole and lockstep.is_leader else ""
        _raise_first(agree(effects.obstacle), Obstacle)
        _raise_first(agree(difference), _Mismatch)
        result = results = others = outcome = parts = args = kwargs = None  # type: ignore[assignment]
        if not all(storage.expired() for storage in watcher.row_storages):
            gc.collect()
        is_kept = not all(storage.expired() for storage in watcher.row_storages)
        _raise_first(agree("it keeps a tensor that has rows for later" * is_kept), Obstacle)
        if watcher.draws and any(map(is_compiled, call.modules)):
            raise Obstacle("compiled code draws its random numbers in a way that a share cannot repeat")
        plan.rules, plan.draws, plan.written_buffers = watcher.rules(), watcher.draws, effects.written_buffers
        plan.is_provisional = outline.has_idle_weights
        return plan

    def _measure_gain(self, plan: Plan, watched_seconds: float, share: Share) -> float:
        """For the report. A small call takes as long for a share as for the whole. A large one needs no timing."""
        if self.is_reduced or watched_seconds > _SLOW_SECONDS:
            return lockstep.size
        call, inputs, turns = self._call, self._inputs(), range(3 if watched_seconds < _QUICK_SECONDS else 1)
        parts, (args, kwargs) = plan.take(inputs, share), call.with_tensors(inputs)
        part = min(self._time(lambda: plan.run(call, parts, share)) for _ in turns)
        if not lockstep.is_leader:
            return 1.0
        return min(lockstep.size, min(self._time(lambda: call.forward(*args, **kwargs)) for _ in turns) / part)

    def _time(self, run: Callable[[], Any]) -> float:
        with self._undone((), lambda: ""):
            began = time.monotonic() - presence.seconds_waited()
            run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            return max(1e-9, time.monotonic() - presence.seconds_waited() - began)

    def _inputs(self) -> list[Tensor]:
        """Cut off from the script's graph."""
        return [
            each.detach().requires_grad_(each.requires_grad) if is_ordinary(each) else each for each in self._tensors
        ]

    @contextlib.contextmanager
    def _undone(self, arguments: Any, undo: Callable[[], str]) -> Iterator[_Effects]:
        effects, printed = _Effects(), io.StringIO()
        generators, buffers, state = Generators(), Buffers(self._buffers), PythonState(self._call.modules, arguments)
        try:
            with contextlib.ExitStack() as quiet:
                quiet.enter_context(policy.trying())
                quiet.enter_context(contextlib.redirect_stdout(printed))
                quiet.enter_context(warnings.catch_warnings(action="ignore"))
                # An enclosing checkpoint counts the tensors that are saved.
                quiet.enter_context(torch.autograd.graph.saved_tensors_hooks(_detach, lambda saved: saved))
                if "torch._dynamo" in sys.modules and any(map(is_compiled, self._call.modules)):
                    quiet.enter_context(torch.compiler.set_stance("force_eager"))
                yield effects
        finally:
            obstacles = undo(), state.restore(), "it prints" * bool(printed.getvalue())
            effects.obstacle, effects.written_buffers = next(filter(None, obstacles), ""), buffers.changed()
            buffers.restore()
            generators.restore()
            torch.clear_autocast_cache()


def _detach(tensor: Tensor) -> Tensor:
    with unobserved():
        return tensor.detach()


def _raise_first(problems: Sequence[str], kind: type[Obstacle]) -> None:
    if problem := max(problems, key=lambda text: (bool(text), "MismatchError" not in text)):
        raise kind(problem)
