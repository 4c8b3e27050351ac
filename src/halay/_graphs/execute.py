"""Carries out an instruction, and turns its errors into the status codes of TensorFlow and XLA."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from halay._api import basics, calls
from halay._api.handles import Call
from halay._api.signatures import for_reduction
from halay._errors import HorovodInternalError, MismatchError
from halay._graphs.frames import Frame, adapter
from halay._graphs.instruction import Action, Instruction
from halay._request import Kind, Request, Signature
from halay._runtime import current

# None for success, or a code and a message.
Status: TypeAlias = tuple[int, str] | None

# The first that fits. Horovod's users catch FailedPreconditionError for a mismatch, and UnknownError for a loss.
_CODES: tuple[tuple[type[BaseException] | tuple[type[BaseException], ...], int], ...] = (
    (MismatchError, 9),
    (HorovodInternalError, 2),
    ((ValueError, TypeError), 3),
    (Exception, 13),
    (BaseException, 1),
)
_interruptions: list[BaseException] = []
# A stall report goes on in indented lines. TensorFlow's own notes follow a tab, or are in brackets.
_OUR_ERROR = re.compile(r"\b(MismatchError|HorovodInternalError|StallError): (.*(?:\n  .*)*)")


def run(instruction: Instruction, frame: Frame) -> Status:
    """Block until the outputs are written."""
    return _status_of(lambda: carry_out(instruction, frame))


def start(instruction: Instruction, frame: Frame, on_done: Callable[[Status], None]) -> Status:
    """Return at once. Unless that is with a failure, `on_done` is called later, from any thread."""

    def begin() -> None:
        _prepare(instruction, frame).start_with(lambda result: on_done(_status_of(result)))

    return _status_of(begin)


def raise_interruption() -> None:
    """After an op was cancelled: raise the KeyboardInterrupt or SystemExit that could not pass through it."""
    if _interruptions:
        raise _interruptions.pop() from None


def our_error_in(message: str) -> HorovodInternalError | None:
    """The failure of a collective, from the text of the framework's error that it became."""
    if found := _OUR_ERROR.search(message):
        return (MismatchError if found[1] == "MismatchError" else HorovodInternalError)(found[2].split(" [Op:")[0])
    return None


def _status_of(work: Callable[[], object]) -> Status:
    session = current.session
    try:
        work()
    except BaseException as error:
        if session and isinstance(error, HorovodInternalError) and not isinstance(error, MismatchError):
            session.has_failed_a_call = True  # The error's type ends here, and `elastic.run` must still know it.
        if not isinstance(error, Exception):
            _interruptions[:] = [error]
        return status_for(error)
    return None


def status_for(error: BaseException) -> Status:
    code = next(code for kinds, code in _CODES if isinstance(error, kinds))
    return code, f"{type(error).__name__}: {error}".replace("\0", "")


def carry_out(instruction: Instruction, frame: Frame) -> None:
    """As `run`, but an error is raised."""
    if instruction.action in _ANSWERS:
        frame.write_counts(0, (), [_ANSWERS[instruction.action](instruction)])
    else:
        _prepare(instruction, frame).run()


def _prepare(instruction: Instruction, frame: Frame) -> Call[Any]:
    action, name, _, op, prescale, postscale, root, names, _, place, note = instruction
    process_set = instruction.process_set()
    if place:
        with calls.Preparing(Kind(action), name, process_set) as engine:
            _check_place(place, engine.me, len(engine.members))
    if action is Action.ALLREDUCE:
        # Not `calls.allreduce`: a step's gradients come this way, and here they cost nothing each.
        with calls.Preparing(Kind.ALLREDUCE, name, process_set) as engine:
            signature = for_reduction(adapter, False, op, prescale, postscale, frame.forms, names, note, frame.devices)
            request = Request(signature, name, frame.sources, frame.outputs_like_inputs())
        return Call(engine, request, lambda: None, lambda: None)
    inputs = frame.inputs()
    if action is Action.REDUCESCATTER:
        return _named(calls.reducescatter(adapter, inputs, name, op, prescale, postscale, process_set), names)
    if action is Action.BROADCAST:
        return calls.broadcast(adapter, inputs, False, name, root, process_set, names)

    size = len(process_set.ranks)
    if frame.has_fixed_shapes:
        rows = [tensor.shape[0] for tensor in inputs if tensor.shape]
        note = f"{rows if action is Action.ALLGATHER else rows[0:1]} rows (under XLA all ranks need the same)"
    if action is Action.ALLGATHER:
        return _named(calls.allgather(adapter, inputs, name, process_set, note), names).then(
            lambda result: frame.write_counts(len(inputs), (len(inputs), size), itertools.chain(*result[1]))
        )
    with calls.Preparing(Kind.ALLTOALL, name, process_set):
        splits = inputs[1].read_counts()
        if splits and frame.has_fixed_shapes:
            raise ValueError("XLA needs the output's shape in advance, so alltoall cannot take splits there.")
    return _named(calls.alltoall(adapter, inputs[0], splits, name, process_set, note), names).then(
        lambda result: frame.write_counts(1, (size,), result[1])
    )


def _check_place(place: tuple[int, ...], me: int, size: int) -> None:
    if place != (me, size):
        raise ValueError(
            f"This function was compiled for rank {place[0]} of {place[1]}, but now runs on rank {me} of {size}. "
            "Compile it again after the job's ranks have changed."
        )


def _named(call: Call[Any], names: tuple[str, ...]) -> Call[Any]:
    if names:
        call.request.signature = _with_names(call.request.signature, names)
    return call


@functools.lru_cache(512)
def _with_names(signature: Signature, names: tuple[str, ...]) -> Signature:
    return dataclasses.replace(signature, names=names)


def _ranks_of(set_id: int) -> tuple[int, ...]:
    ranks = current.require_session().ranks.get(set_id)
    if ranks is None:
        raise ValueError(f"No process set has the id {set_id}. Pass the process_set_id of a registered one.")
    return ranks


def _included(instruction: Instruction) -> int:
    """Horovod's answers: 1 or 0, -1 before init(), and -3 for an unknown set."""
    if current.session is None:
        return -1
    ranks = current.session.ranks.get(instruction.root)
    return -3 if ranks is None else int(basics.rank() in ranks)


def _barrier(instruction: Instruction) -> int:
    basics.barrier(instruction.process_set())
    return 0


_ANSWERS: dict[Action, Callable[[Instruction], int]] = {
    Action.BARRIER: _barrier,
    Action.JOIN: lambda _: basics.join(),
    Action.RANK: lambda _: basics.rank(),
    Action.LOCAL_RANK: lambda _: basics.local_rank(),
    Action.LOCAL_SIZE: lambda _: basics.local_size(),
    Action.SIZE: lambda instruction: len(_ranks_of(instruction.root)),
    Action.INCLUDED: _included,
}
