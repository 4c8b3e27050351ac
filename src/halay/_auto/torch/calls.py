"""Splits the outermost call of a module that allows it: each rank computes its rows, and all get the result."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import halay.torch as hvd
from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.rows import own_share
from halay._auto.torch import backward, divergence, fingerprints, graph, structure, trees
from halay._auto.torch._compat import (
    StopRecomputation,
    intercept_calls,
    is_being_transformed,
    is_compiled,
    next_node_number,
    plain_call,
)
from halay._auto.torch.axes import Obstacle
from halay._auto.torch.check import Inconclusive, find_plan
from halay._auto.torch.memory import Buffers, Generators, buffers_of
from halay._auto.torch.plan import Call, Plan
from halay._auto.torch.policy import policy
from halay._auto.torch.verdicts import agree, any_rank, describe

# Weights change, and with them what a check can see. So it is repeated after 100 calls, 1,000, and so on.
_FIRST_REPEAT = 100
# After so many, a module that keeps surprising is left to its layers.
_SETBACKS = 8
_FAILED: Any = object()


@dataclass
class _Case:
    """What is known of the calls of one module with one signature."""

    plan: Plan | None = None
    is_refused: bool = False
    checked_sizes: set[Hashable] = field(default_factory=set)
    node_types: set[str] = field(default_factory=set)
    calls: int = 0
    next_check: int = _FIRST_REPEAT
    setbacks: int = 0


# By the module's id, since a module may define equality.
_cases: dict[int, dict[Hashable, _Case]] = {}


def install(forward: Callable[[Call], Any]) -> None:
    """`forward` gets each outermost call of a module that has weights: `split`, or something in front of that."""

    def run(call: Call) -> Any:
        if not divergence.is_parting():
            return forward(call)
        divergence.leave_if_free()
        return call.run_whole()

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not lockstep.can_meet or is_being_transformed():
            return plain_call(module, *args, **kwargs)
        if structure.is_keras_layer(module):
            return structure.call_keras_layer(module, args, kwargs)
        if structure.is_inside_keras():
            return plain_call(module, *args, **kwargs)
        policy.prepare(module)
        modules = structure.family(module)
        if not structure.is_worth_splitting(modules):
            return plain_call(module, *args, **kwargs)
        return structure.call_with_forward(module, lambda *given: run(Call(modules, *given)), args, kwargs)

    intercept_calls(call_module)


def split(call: Call, batches_may_differ: bool = False) -> Any:
    """If the ranks' batches differ, each computes its own. Unless they may, the ranks also part."""
    case = _case_of(call)
    if not case.is_refused and (obstacle := structure.find_obstacle(call.modules)):
        _refuse(call, case, obstacle)
    if case.is_refused:
        return _run_layers(call)
    if case.plan is None and structure.is_lazy(call.module):
        return call.run_whole()
    needs_check = _meet(call, case, batches_may_differ)
    while needs_check is not None:
        if needs_check and not _check(call, case):
            break
        assert case.plan is not None
        count = call.count_rows(case.plan.inputs)
        if count is None or count < lockstep.size:
            break
        if (result := _run_share(call, case, case.plan, count, is_new=needs_check)) is not _FAILED:
            return result
        if case.is_refused:
            break
        needs_check = True
    return _run_layers(call) if case.is_refused else call.run_whole()


def _case_of(call: Call) -> _Case:
    key = id(call.module)
    if key not in _cases:
        _cases[key] = {}
        weakref.finalize(call.module, _cases.pop, key, None)
    return _cases[key].setdefault(call.setting.signature, _Case())


def _run_layers(call: Call) -> Any:
    """Each call of a layer is then an outermost one."""
    if 0 < call.likeliest_rows() < lockstep.size:
        return call.run_whole()
    args, kwargs = call.arguments
    return call.forward(*args, **kwargs)


def _size_class(call: Call, plan: Plan) -> Hashable:
    """A model may treat a large batch in another way."""
    count = call.count_rows(plan.inputs)
    return count and count.bit_length()


def _meet(call: Call, case: _Case, batches_may_differ: bool) -> bool | None:
    """Whether the call needs a check, or None if the ranks don't hold the same."""
    with ledger.checking():
        plan, count = case.plan, case.plan and call.count_rows(case.plan.inputs)
        needs_check = plan is None or count is None
        if plan and count and count >= lockstep.size:
            needs_check = case.calls >= case.next_check or _size_class(call, plan) not in case.checked_sizes
        batch = [fingerprints.of_tensor(each) for each in call.tensors if not policy.is_sharded(each)]
        batch += [fingerprints.of_number(each) for each in call.outline if isinstance(each, int | float)]
        weights = structure.fingerprint_weights(call.module, None if plan is None else case.calls)
        digest = Generators().digest if plan is None or plan.draws else None
    notes = lockstep.meet(f"a call of {call.name}", (needs_check, batch, weights, digest))
    if notes is None:
        return None
    needs, batches, all_weights, digests = zip(*notes, strict=True)
    if (stray := fingerprints.first_stray(batches)) is not None:
        if not batches_may_differ:
            divergence.part(f"rank {stray} has another batch for {call.name} than rank 0")
        return None
    if len(set(map(len, all_weights))) == 1 and (stray := fingerprints.first_stray(all_weights)) is not None:
        divergence.part(f"rank {stray} has other weights in {call.name} than rank 0")
        return None
    if len(set(digests)) > 1:
        hvd.broadcast_object(Generators()).restore()
    return any(needs)


def _check(call: Call, case: _Case) -> bool:
    try:
        with ledger.checking(), lockstep.apart():
            plan = find_plan(call)
    except Inconclusive:
        return False
    except Obstacle as obstacle:
        is_late = case.calls >= case.next_check > 1
        warning = f". That showed only after {case.calls} split calls, whose results may be off" * is_late
        _refuse(call, case, f"{obstacle}{warning}")
        return False
    if case.plan and case.plan.inputs == plan.inputs and case.plan.outputs == plan.outputs:
        for op, sites in case.plan.rules.items():  # The paths that earlier checks took remain known.
            plan.rules[op] = sites | plan.rules.get(op, {})
        plan.draws |= case.plan.draws
        plan.written_buffers = sorted({*plan.written_buffers, *case.plan.written_buffers})
    elif case.plan:
        case.checked_sizes.clear()
        case.setbacks += 1
    case.plan = plan
    case.checked_sizes.add(_size_class(call, plan))
    is_soon = plan.is_provisional and case.calls < _FIRST_REPEAT
    case.next_check = max(1, 4 * case.calls) if is_soon else max(_FIRST_REPEAT, 10 * case.calls)
    backward.register(call.module.parameters())
    return True


def _run_share(call: Call, case: _Case, plan: Plan, count: int, is_new: bool) -> Any:
    """Anything that the check did not see makes every rank undo the call."""
    share, problem, first_node = own_share(count), "", next_node_number()
    all_buffers = buffers_of(call.module) if plan.written_buffers else []
    generators, buffers = Generators(), Buffers([all_buffers[index] for index in plan.written_buffers])
    with lockstep.apart():
        try:
            with ledger.sharing(plan.gain) as busy, policy.trying():
                parts = plan.take(call.tensors, share)
                result = plan.run(call, parts, share)
            results, _ = trees.flatten(result)
            plan.check_results(results, share)
            node_types = {type(node).__name__ for node in graph.nodes(results, first_node)}
            is_drawing = not plan.draws and Generators().digest != generators.digest
            if is_drawing or not (is_new or node_types <= case.node_types):
                raise Obstacle("it keeps taking paths that no check has seen")
        except StopRecomputation:
            raise
        except Exception as error:
            problem = describe(error)
        if not any_rank(bool(problem)):
            case.node_types |= node_types
            case.calls += 1
            ledger.note_split(call.name)
            backward.expect(plan.gain, busy[0])
            return trees.substitute(result, results, plan.gather(results, share))
        problem = next(filter(None, agree(problem)))
    generators.restore()
    buffers.restore()
    case.setbacks += 1
    if is_new or case.setbacks > _SETBACKS:
        _refuse(call, case, problem)
    return _FAILED


def _refuse(call: Call, case: _Case, reason: str) -> None:
    case.is_refused = True
    if 0 < call.likeliest_rows() < 2 * lockstep.size and ledger.has_split:
        return  # The last batch of an epoch is not worth a word.
    has_layers = any(structure.is_worth_splitting([layer]) for layer in call.modules[1:])
    is_opaque = is_compiled(call.module) or isinstance(call.module, torch.jit.ScriptModule)
    if has_layers and not is_opaque and not 0 < call.likeliest_rows() < lockstep.size:
        ledger.note_unsplit(call.name, reason, "Its layers are split instead")
    else:
        ledger.note_unsplit(call.name, reason)
