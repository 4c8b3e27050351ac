"""Decides what becomes of a model call: it is split, it is left to the layers inside it, or it runs as it is."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.tensorflow import _compat, checksums, loading, meetings
from halay._auto.tensorflow.calls import Call
from halay._auto.tensorflow.check import Plan, check
from halay._auto.tensorflow.meetings import Site
from halay._auto.tensorflow.samples import ROWS
from halay._auto.tensorflow.share import Share
from halay._auto.tensorflow.state import NotYet, Unsplittable, current_graph, state


@dataclasses.dataclass
class _History:
    # For each signature, the plan or the reason why there is none.
    verdicts: dict[Hashable, Plan | str] = dataclasses.field(default_factory=dict)
    has_run: bool = False


# By id, since a model may define its own equality.
_histories: dict[int, _History] = {}


def is_wanted() -> bool:
    """Whether a model call here and now concerns `dispatch` at all."""
    if state.current is not None or not lockstep.can_meet:
        return False
    if state.is_plain:
        return bool(state.why_plain) or state.survey is not None
    # Eager code inside a running graph is a py_function's, and a graph outside any call is to be saved or exported.
    return bool(tf.executing_eagerly()) == (state.run is None)


def dispatch(call: Call, is_built: bool = True) -> Any:
    """The call's result. The layers of a model that cannot be split come here one by one."""
    history = _history_of(call.model)
    if not call.is_worth_splitting():
        is_new, history.has_run = not history.has_run, True
        if is_new and not is_built and state.survey is not None:
            state.survey.append(call.name)
        return _run_plain(call) if is_new and tf.executing_eagerly() else call.run_whole()
    if state.survey is not None:
        state.survey.append(call.name)
    if reason := state.why_plain or _obstacle():
        ledger.note_unsplit(call.name, reason)
    if reason or state.is_plain:
        return _run_plain(call)
    signature = call.signature()
    if signature not in history.verdicts:
        with ledger.checking():
            verdict = _judge(call, history.has_run)
        if verdict is None:
            history.has_run = True
            return _run_plain(call)
        history.verdicts[signature] = verdict
    plan = history.verdicts[signature]
    if isinstance(plan, str):
        instead = "Its layers are split one by one" if len(call.members()) > 1 else "Every rank computes all of it"
        ledger.note_unsplit(call.name, plan, instead)
        return call.run_whole()
    return _split(call, plan)


def _judge(call: Call, may_build: bool) -> Plan | str | None:
    try:
        return check(call, may_build)
    except Unsplittable as refusal:
        return str(refusal)
    except NotYet:
        return None


def _history_of(model: Any) -> _History:
    if id(model) not in _histories:
        _histories[id(model)] = _History()
        weakref.finalize(model, _histories.pop, id(model), None)
    return _histories[id(model)]


def _run_plain(call: Call) -> Any:
    with state.having(is_plain=True, why_plain="", survey=None):
        return call.run_whole()


def _obstacle() -> str:
    graph = current_graph()
    if tf.distribute.has_strategy():
        return "it runs under a tf.distribute strategy"
    if any(tape.graph is tf.autodiff.ForwardAccumulator for tape in state.tapes):
        return "the script differentiates it in forward mode"
    if any(tape.graph is not graph for tape in state.tapes):
        return "it is called in a loop or branch of a graph, and the tape is outside that"
    return ""


def _split(call: Call, plan: Plan) -> Any:
    is_eager, is_taped = tf.executing_eagerly(), bool(state.tapes)
    work, fixed = plan.cost.seconds(is_taped, is_eager)
    loading.note_use()
    site = Site(call.name, work / ROWS, fixed, is_taped)
    with _compat.unrecorded(), ledger.checking():
        lengths = tf.stack([tf.shape(x)[0] for x, rows in zip(call.inputs, call.has_rows, strict=True) if rows])
        notes = [lengths, checksums.of_tensors(call.inputs), checksums.of_weights(plan.weights)]
    meet: Callable[..., tuple[int, int]] = functools.partial(meetings.before_call, site)
    if not is_eager:
        start, count = tf.unstack(meetings.in_graph(meet, notes, [2]))
        return _recorded(Share(call, plan, site, lengths[0], start, count)).run()
    start, count = meet(*map(np.asarray, notes))
    if count == call.rows:
        return _run_plain(call)
    with ledger.sharing(site.gain(int(lengths[0]), count)):
        return _recorded(Share(call, plan, site, call.rows, start, count)).run()


def _recorded(share: Share) -> Share:
    for tape in state.tapes:
        tape.shares.append(share)
    return share
