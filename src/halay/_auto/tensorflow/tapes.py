"""Makes a tape that has recorded split calls give the whole batch's gradients, on every rank."""

import contextlib
import functools
from typing import Any

import tensorflow as tf

from halay._auto.ledger import ledger
from halay._auto.lockstep import lockstep
from halay._auto.patching import wrap
from halay._auto.tensorflow import _compat, meetings
from halay._auto.tensorflow.exchange import Exchange
from halay._auto.tensorflow.share import Share
from halay._auto.tensorflow.state import Recording, current_graph, state

_ATTRIBUTE = "_halay_recording"


def install() -> None:
    wrap(_compat.TAPE_STARTS, _start)
    wrap(_compat.TAPE_STOPS, _stop)
    wrap((tf.autodiff.ForwardAccumulator, "__enter__"), _start)
    wrap((tf.autodiff.ForwardAccumulator, "__exit__"), _stop)
    wrap((tf.GradientTape, "gradient"), _gradient)
    for name in ("jacobian", "batch_jacobian"):
        wrap((tf.GradientTape, name), _jacobian)


def _start(original: Any, tape: Any) -> Any:
    result = original(tape)
    graph = current_graph() if isinstance(tape, tf.GradientTape) else tf.autodiff.ForwardAccumulator
    state.tapes.append(vars(tape).setdefault(_ATTRIBUTE, Recording(graph)))
    return result


def _stop(original: Any, tape: Any, *args: Any) -> Any:
    result = original(tape, *args)
    if (recording := vars(tape).get(_ATTRIBUTE)) in state.tapes:
        state.tapes.remove(recording)
    return result


def _shares_of(tape: Any) -> list[Share]:
    recording = vars(tape).get(_ATTRIBUTE)
    return [] if recording is None else list(recording.shares)


def _jacobian(original: Any, tape: Any, target: Any, sources: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Its backward pass is vectorized, which a collective cannot be. So each rank computes all of it."""
    shares, positional = _shares_of(tape), [target, *[sources] * (sources is not None), *args]
    if not shares:
        return original(tape, *positional, **kwargs)
    for share in shares:
        share.site.refuse("the script takes its Jacobian")
    _prepare_alone(shares, sources)
    with state.plain(), state.having(is_reducing=False):
        return original(tape, *positional, **kwargs)


def _gradient(
    original: Any, tape: Any, target: Any, sources: Any, output_gradients: Any = None, *args: Any, **kwargs: Any
) -> Any:
    shares = _shares_of(tape)
    if not shares or state.is_plain or target is None:
        if shares and not state.is_reducing:
            _prepare_alone(shares, sources)
        with state.plain():
            return original(tape, target, sources, output_gradients, *args, **kwargs)
    names = " and ".join(dict.fromkeys(share.site.name for share in shares))
    timing: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if not tf.executing_eagerly():
        is_together = meetings.in_graph(functools.partial(meetings.before_gradient, names), [], []) > 0
    elif is_together := lockstep.can_meet and meetings.before_gradient(names):
        timing = ledger.sharing(max(share.site.gain(share.rows, share.count) for share in shares))
    else:
        _prepare_alone(shares, sources)
        with state.plain():
            return original(tape, target, sources, output_gradients, *args, **kwargs)
    for outer in state.tapes:
        outer.shares += [share for share in shares if share not in outer.shares]
    exchange = Exchange(is_together, [share.site for share in shares])
    # An output may feed another output inside the call, and only its own rows there know of that.
    linked = {id(whole): (share, own) for share in shares for whole, own in share.linked}
    flat = tf.nest.flatten(sources)
    with timing, state.plain(), state.having(is_reducing=True):
        target, seed = _seed(tape, target, output_gradients, exchange)
        inner = [linked[id(source)][1] if id(source) in linked else source for source in flat]
        grads = list(original(tape, target, inner, seed, *args, **kwargs))
        summed = iter(_sum([grad for grad, x in zip(grads, flat, strict=True) if id(x) not in linked], exchange))
        for index, (source, grad) in enumerate(zip(flat, grads, strict=True)):
            if id(source) not in linked:
                grads[index] = next(summed)
            elif grad is not None:
                share = linked[id(source)][0]
                grads[index] = share.exchange.gather(tf.convert_to_tensor(grad), share.start, source.shape[0])
    return tf.nest.pack_sequence_as(sources, grads)


def _prepare_alone(shares: list[Share], sources: Any) -> None:
    wanted = set(map(id, tf.nest.flatten(sources)))
    for share in shares:
        if share.replay and any(id(whole) in wanted for whole, _ in share.linked):
            raise RuntimeError(
                f"One rank cannot take this gradient with respect to an output of {share.site.name}, whose call was "
                "split. Run this script without --auto."
            )
        if share.replay and tf.executing_eagerly():
            share.replay.prepare()


def _seed(tape: Any, target: Any, output_gradients: Any, exchange: Exchange) -> tuple[Any, Any]:
    """One target, since a tape takes several in an order that differs between processes. Only rank 0's counts."""
    targets = [tf.convert_to_tensor(each) for each in tf.nest.flatten(target)]
    given = [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients)
    seeds = [
        exchange.only_leader(tf.ones_like(each) if seed is None else tf.convert_to_tensor(seed))
        for each, seed in zip(targets, given, strict=True)
        if each.dtype.is_floating or each.dtype.is_complex
    ]
    targets = [each for each in targets if each.dtype.is_floating or each.dtype.is_complex]
    if len(targets) == 1:
        return targets[0], seeds[0]
    with _compat.recording(tape):
        joined = tf.identity(0.0)
        _compat.record_gradient([joined], targets, lambda _: seeds)
    return joined, None


def _sum(grads: list[Any], exchange: Exchange) -> list[Any]:
    """Sparse gradients stay sparse, as some optimizers treat them differently."""
    if exchange.is_split is True:
        grads = _alike(grads)
    dense = [grad for grad in grads if isinstance(grad, tf.Tensor)]
    totals = iter(exchange.sum(dense) if dense else ())

    def whole(grad: Any) -> Any:
        if not isinstance(grad, tf.IndexedSlices):
            return grad if grad is None else next(totals)
        if state.tapes:  # A gather's own gradient would need to know where each rank's values begin.
            return exchange.sum([tf.convert_to_tensor(grad)])[0]
        values, indices = (exchange.gather_unrecorded(part, None) for part in (grad.values, grad.indices))
        return tf.IndexedSlices(values, indices, grad.dense_shape)

    return [whole(grad) for grad in grads]


def _alike(grads: list[Any]) -> list[Any]:
    """Eager code may branch on its rows, so that a weight has a gradient on some ranks only."""
    forms = [grad if grad is None else (type(grad).__name__, grad.dtype.name, _shape_of(grad)) for grad in grads]
    notes = lockstep.meet("the end of a backward pass", forms)
    if notes is None:
        raise RuntimeError("The ranks have parted in the middle of a backward pass. Run this script without --auto.")
    alike = []
    for grad, *theirs in zip(grads, *notes, strict=True):
        if len(set(theirs)) > 1:
            _, dtype, shape = next(form for form in theirs if form)
            grad = tf.zeros(shape, dtype) if grad is None else tf.convert_to_tensor(grad)
        alike.append(grad)
    return alike


def _shape_of(grad: Any) -> tuple[int, ...]:
    return tuple(grad.dense_shape.numpy().tolist() if isinstance(grad, tf.IndexedSlices) else grad.shape)
